#!/bin/bash
# The cases, which boot.sh runs as root in its virtual machine. They add users and freeze /home.
set -uo pipefail

if [[ $0 != /trial/guest.sh ]]; then
    echo "$0 is only for the machine that boot.sh makes" >&2
    exit 2
fi

unit=ckptd@alice.service

as() { setpriv --reuid "$1" --regid "$(id -g "$1")" --init-groups --reset-env "${@:2}"; }
property() { systemctl show --value -p "$1" "${2:-$unit}"; }
is() { [[ $(property "$1") == *"$2"* ]]; }
logged() { journalctl -o cat -u "$unit" "${@:2}" | grep -- "$1" >/dev/null; }
holds() { ckptctl verify "/home/$1" --step "$2"; }
ask() { echo "{\"op\":\"$2\"}" | as "$1" socat -t 30 - UNIX-CONNECT:/run/ckptd/alice.sock.d/monitor; }
says() { jq -en "input | $1"; }
fails() { ! "$@"; }

eventually() {
    local deadline=$((SECONDS + 90))
    until "$@"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.5
    done
}

configure() {
    mkdir -p "/run/systemd/system/$unit.d"
    printf '%s\n' '[Service]' "$@" >"/run/systemd/system/$unit.d/trial.conf"
    systemctl daemon-reload
}

# Starts alice's trainer as a job with its own cgroup, and has it make step 1 durable.
begin_job() {
    coproc job {
        exec systemd-run --quiet --scope --unit "job-$1" \
            setpriv --reuid alice --regid alice --init-groups --reset-env /trial/saver "/home/alice/$1"
    }
    tell 1
    tell wait
}

tell() {
    echo "$1" >&"${job[1]}"
    hear "$1"
}

hear() {
    local reply
    read -r -t 120 reply <&"${job[0]}"
    [[ $reply == "done $1" ]]
}

# Leaves the daemon with step 2 half done.
get_stuck() {
    fsfreeze -f /home
    tell 2
    eventually is StatusText '1 save not yet durable'
}

bobs_manager() {
    as bob env "XDG_RUNTIME_DIR=/run/user/$(id -u bob)" systemctl --user "$@"
}

enable_bobs_unit() {
    loginctl enable-linger bob
    eventually systemctl is-active "user@$(id -u bob).service"
    bobs_manager daemon-reload
    bobs_manager enable --now ckptd.socket
}

case_save() {
    fails ckptctl status --socket /run/ckptd/alice.sock
    is ActiveState inactive
    echo 1 | as alice /trial/saver /home/alice/save
    holds alice/save 1
    is ActiveState active
    as alice ckptctl status --json | says '.kind == "service"'
    fails nsenter -m -t "$(property MainPID)" test -e /home/alice
    ps -L -o ni=,cls= -p "$(property MainPID)" | grep -E '[1-9][0-9]* +B'
    logged 'step-1 is durable' -p 6..6
}

case_stop_during_a_save() {
    begin_job stop
    get_stuck
    systemctl stop --no-block "$unit"
    eventually is StatusText Finishing
    ask alice status | says .draining
    echo 3 >&"${job[1]}"
    sleep 2
    fsfreeze -u /home
    hear 3
    tell wait
    holds alice/stop 2
    holds alice/stop 3
    is NRestarts 0
}

case_a_stop_is_extended() {
    configure TimeoutStopSec=3
    begin_job extended
    get_stuck
    systemctl kill -s KILL job-extended.scope
    systemctl stop --no-block "$unit"
    sleep 6
    is ActiveState deactivating
    fsfreeze -u /home
    eventually is ActiveState inactive
    is Result success
    holds alice/extended 2
}

case_a_stop_that_is_stuck_ends() {
    begin_job stuck
    get_stuck
    systemctl stop --no-block "$unit"
    sleep 110
    is SubState stop-sigterm
    eventually logged 'timed out'
    fsfreeze -u /home
    tell wait
    holds alice/stuck 2
}

case_the_whole_job_is_killed() {
    begin_job killed
    get_stuck
    systemctl kill -s KILL job-killed.scope
    fsfreeze -u /home
    eventually holds alice/killed 2
}

case_the_daemon_is_killed() {
    begin_job crash
    get_stuck
    kill -KILL "$(property MainPID)"
    fsfreeze -u /home
    tell wait
    holds alice/crash 2
    is NRestarts 1
}

case_watchdog() {
    configure WatchdogSec=4
    begin_job watchdog
    get_stuck
    sleep 6
    fsfreeze -u /home
    tell wait
    is NRestarts 0
    kill -STOP "$(property MainPID)"
    tell 3
    tell wait
    holds alice/watchdog 3
    logged 'Watchdog timeout'
}

case_wrong_setting() {
    begin_job setting
    echo CKPTD_MEMORY=lots >/etc/default/ckptd@alice
    fails systemctl restart "$unit"
    is StatusText CKPTD_MEMORY
    fails as alice /trial/saver /home/alice/refused <<<1 2>/tmp/said
    grep "cannot start: CKPTD_MEMORY is 'lots'" /tmp/said
    tell 2
    sleep 8
    echo CKPTD_MEMORY=256M >/etc/default/ckptd@alice
    tell wait
    holds alice/setting 2
    ask alice status | says '.memory.budget_bytes == 268435456'
    eventually logged CKPTD_MEMORY -p err
}

case_monitor_group() {
    begin_job watched
    ask nagios status | says '.runs[0].last_durable_step == 1'
    ask root status | says .ok
    ask nagios drain | says '.error.code == "denied"'
    as nagios ckptctl status --all | grep /home/alice/watched
    as nagios ckptctl metrics --all | grep 'user="alice"'
    fails as first-last ckptctl status --socket /run/ckptd/alice.sock 2>/tmp/said
    grep 'serves uid' /tmp/said
    fails as nagios socat /dev/null UNIX-CONNECT:/run/ckptd/alice.sock
}

case_metrics_file() {
    install -d -m 1777 /var/lib/ckptd-metrics
    configure Environment=CKPTD_METRICS_FILE=/var/lib/ckptd-metrics/%i.prom \
        ReadWritePaths=/var/lib/ckptd-metrics
    begin_job metrics
    eventually as nagios grep '^ckptd_saves_durable_total.* 1$' /var/lib/ckptd-metrics/alice.prom
}

case_user_names() {
    local pair user instance
    for pair in first-last:first-last 'a.b@corp:a.b@corp' "odd\$:$(id -u 'odd$')"; do
        user=${pair%:*} instance=${pair#*:}
        systemctl enable --now "ckptd@$instance.socket"
        echo 1 | as "$user" /trial/saver "/home/$user/run"
        holds "$user/run" 1
        systemctl is-active "ckptd@$instance.service"
        systemctl disable --now "ckptd@$instance.socket"
        [[ ! -e /run/ckptd/$instance.sock ]]
    done
}

case_user_unit() {
    local uid
    uid=$(id -u bob)
    enable_bobs_unit
    fails as bob ckptctl status
    fails bobs_manager is-active ckptd.service
    echo 1 | as bob /trial/saver /home/bob/run
    holds bob/run 1
    bobs_manager is-active ckptd.service
    as bob ckptctl status --json | says ".socket == \"/run/user/$uid/ckptd.sock\""
    ckptctl status --all | grep /home/bob/run
    journalctl _SYSTEMD_USER_UNIT=ckptd.service | grep 'is durable'
}

case_the_socket_is_restarted_and_then_stopped() {
    begin_job outliving
    systemctl restart ckptd@alice.socket
    tell 2
    tell wait
    ask alice status | says '.runs[0].last_durable_step == 2'
    systemctl stop ckptd@alice.socket
    tell 3
    tell wait
    holds alice/outliving 3
    as alice ckptctl status --json | says '.kind != "service" and .runs[0].last_durable_step == 3'
}

case_removal() {
    enable_bobs_unit
    echo 1 | as bob /trial/saver /home/bob/removal
    dpkg -r ckptd
    [[ ! -e /run/ckptd/alice.sock ]]
    eventually test ! -e "/run/user/$(id -u bob)/ckptd.sock"
    eventually fails pgrep -x ckptd
}

case_upgrade() {
    begin_job upgrade
    dpkg -i /trial/ckptd.deb
    tell 2
    systemctl try-restart 'ckptd@*.service'
    tell 3
    tell wait
    holds alice/upgrade 2
    holds alice/upgrade 3
}

set_up() {
    mount /dev/vdb /home
    dpkg -i /trial/ckptd.deb
    local user
    for user in alice bob first-last a.b@corp 'odd$' nagios; do
        useradd --badname -m "$user"
    done
    usermod -aG ckptd-monitor nagios
    systemctl enable --now ckptd@alice.socket
}

tidy() {
    fsfreeze -u /home
    systemctl stop 'job-*.scope'
    rm -f /etc/default/ckptd@alice
    [[ -e /usr/bin/ckptctl ]] || dpkg -i /trial/ckptd.deb >/dev/null
    systemctl stop "$unit"
    systemctl reset-failed
    systemctl start ckptd@alice.socket
    rm -r "/run/systemd/system/$unit.d" && systemctl daemon-reload
} 2>/dev/null

# `set -e` does nothing inside a condition, so the status is looked at afterwards.
attempt() {
    (
        set -ex
        "$1"
    ) >/tmp/attempt 2>&1
    if (($? == 0)); then
        echo "ok $1"
    else
        failed=yes
        echo "FAILED $1"
        tail -n 25 /tmp/attempt
        journalctl --no-pager -n 15 -u 'ckptd@*'
    fi
}

# The shutdown that follows finds the daemon with a save that it has not read yet.
leave_a_save() {
    begin_job shutdown
    kill -STOP "$(property MainPID)"
    tell 2
    systemctl kill -s KILL job-shutdown.scope
    systemctl --no-block poweroff
}

failed=
systemctl --version | head -n 1
attempt set_up
for name in ${*:-$(compgen -A function case_)}; do
    attempt "$name"
    tidy
done
systemd-analyze security "$unit" | tail -n 1
journalctl --no-pager -o short -u "$unit" | head -n 12
[[ $failed ]] || echo "all cases passed"
leave_a_save
