# The libraries that ckptd needs, each as the target PkgConfig::<name>.

find_package(Threads REQUIRED)
find_package(PkgConfig QUIET)
if(NOT PKG_CONFIG_FOUND)
  message(FATAL_ERROR "pkg-config is missing. On Debian or Ubuntu: apt-get install pkg-config")
endif()

set(missing_packages "")
macro(ckptd_require name module package)
  pkg_check_modules(${name} QUIET IMPORTED_TARGET GLOBAL ${module})
  if(NOT ${name}_FOUND)
    list(APPEND missing_packages ${package})
  endif()
endmacro()

ckptd_require(uv libuv>=1.40 libuv1-dev)
ckptd_require(lz4 liblz4 liblz4-dev)
ckptd_require(zstd libzstd>=1.4.8 libzstd-dev)
ckptd_require(xxhash libxxhash>=0.8.0 libxxhash-dev)
ckptd_require(cjson libcjson>=1.7.13 libcjson-dev)
if(CKPTD_TESTS)
  ckptd_require(criterion criterion libcriterion-dev)
endif()

if(missing_packages)
  list(JOIN missing_packages " " names)
  message(FATAL_ERROR "Libraries are missing. On Debian or Ubuntu: apt-get install ${names}")
endif()
