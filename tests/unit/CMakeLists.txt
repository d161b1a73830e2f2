ckptd_add_test(unit_tests
  SOURCES test_channel.c test_file_names.c test_format.c test_json.c test_strided.c
          test_table.c test_text.c test_thread.c
  LIBRARIES ckptd_test_support)
