# shellcheck shell=bash
# Finds or installs the programs that the other scripts need. Source it from the repository's root.
#
# Only root's `apt` packages change the system. Everything else goes into the cache directory, which can be deleted
# at any time. `conda` needs micromamba on PATH.

declare -A sources=(
    [mariadbd]='apt mariadb-server-core mariadb-client-core'
    [mariadb]='apt mariadb-client-core'
    [mariadb-dump]='apt mariadb-client'
    [mariadb-binlog]='apt mariadb-client'
    [mariadb-backup]='apt mariadb-backup'
    [mydumper]='apt mydumper'
    [myloader]='apt mydumper'
    [pt-table-checksum]='apt percona-toolkit'
    [pt-online-schema-change]='apt percona-toolkit'
    [sysbench]='apt sysbench'
    [python3]='apt python3'
    [shellcheck]='apt shellcheck'
    [node]='apt nodejs'
    [npm]='apt npm'
    [chromium]='apt chromium'
    [curl]='apt curl'
    [openssl]='apt openssl'
    [script]='apt bsdutils'
    # For the login plugins, which lie beside it.
    [mariadbd-safe]='deb mariadb-server'
    [prometheus]='deb prometheus'
    [promtool]='deb prometheus'
    [mysqld]='conda mysql-server=8.4 mysql-client=8.4'
    [mysql]='conda mysql-client=8.4'
    [mysqldump]='conda mysql-client=8.4'
    [mysqlbinlog]='conda mysql-client=8.4'
    [grpcurl]='conda grpcurl'
    [buf]='conda buf'
    [minio]='conda minio-server'
    [helm]='conda kubernetes-helm=4'
    [kubectl]='conda kubernetes-client=1.34'
    [kube-apiserver]='conda kubernetes-server=1.34'
    [kube-controller-manager]='conda kubernetes-server=1.34'
    [etcd]='conda etcd'
    [go]='conda go-nocgo'
    [azurite-blob]='npm azurite@3.37.0'
    [playwright-core]='npm playwright-core@1.64.1 axe-core@4.14.1'
    [fake-gcs-server]='go github.com/fsouza/fake-gcs-server@v1.56.1'
)

cache=${XDG_CACHE_HOME:-$HOME/.cache}/redoubt-dev
debs=$cache/debian
PATH=$PATH:/usr/sbin:$cache/bin:$cache/npm/node_modules/.bin:$debs/usr/bin:$debs/usr/sbin

use_unpacked_libraries() {
    local libraries
    libraries=$debs/usr/lib/$(uname -m)-linux-gnu:$debs/lib/$(uname -m)-linux-gnu
    if [[ -d $debs/usr && ${LD_LIBRARY_PATH:-} != *"$libraries"* ]]; then
        export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$libraries
    fi
}
use_unpacked_libraries

# Prints where the tool is, looking as the test kit does.
locate() {
    local variable=REDOUBT_TEST_${1^^} search=$PATH path server
    variable=${variable//-/_}
    if [[ -n ${!variable:-} ]]; then
        echo "${!variable}"
        return
    fi
    # MySQL's clients are looked for next to its server first.
    if [[ $1 == mysql* && $1 != mysqld ]] && server=$(locate mysqld); then
        search=$(dirname "$(realpath "$server")"):$search
    fi
    while read -r path; do
        # MariaDB installs its programs under MySQL's names too. Its mysqlbinlog names no vendor, and calls itself 3.x.
        if [[ $1 != mysql* || ! $("$path" --version) =~ MariaDB|\ Ver\ 3\. ]]; then
            echo "$path"
            return
        fi
    done < <(PATH=$search type -ap "$1")
    return 1
}

install_apt() {
    type -p apt-get >/dev/null || return
    if ((EUID == 0)); then
        apt-get -qq update && DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "$@"
    else
        install_deb "$@"
    fi
}

# Unpacks the packages and whatever they lack. That needs no rights, and starts no service.
install_deb() {
    type -p apt-get >/dev/null || return
    local deb apt=(apt-get -qq -o "Dir::State::Lists=$debs/lists" -o "Dir::Cache=$debs/cache" -o Debug::NoLocking=1)
    mkdir -p "$debs/lists/partial" "$debs/cache/archives/partial"
    "${apt[@]}" update && "${apt[@]}" install --download-only --no-install-recommends "$@" || return
    for deb in "$debs"/cache/archives/*.deb; do
        dpkg-deb --extract "$deb" "$debs" && rm "$deb" || return
    done
    use_unpacked_libraries
}

# Only the tool itself goes on PATH: an environment brings programs that would hide the system's.
install_conda() {
    type -p micromamba >/dev/null || return
    micromamba create --quiet --yes --prefix "$cache/conda/$tool" --override-channels --channel conda-forge "$@" &&
        mkdir -p "$cache/bin" && ln -sf "$cache/conda/$tool/bin/$tool" "$cache/bin/"
}

install_npm() {
    have node && have npm && npm install --loglevel error --ignore-scripts --no-audit --no-fund --prefix "$cache/npm" "$@"
}

install_go() {
    have go && GOBIN=$cache/bin go install "$@"
}

declare -A tried=()

# Succeeds if the tool is there or can be installed.
have() {
    local tool=$1 source
    locate "$tool" >/dev/null && return
    [[ -z ${tried[$tool]:-} ]] || return
    tried[$tool]=1
    read -ra source <<<"${sources[$tool]}"
    echo "Installing $tool (${source[*]})" >&2
    "install_${source[0]}" "${source[@]:1}" >/dev/null </dev/null && locate "$tool" >/dev/null
}

need() {
    local tool
    for tool; do
        have "$tool" && continue
        echo "Cannot find or install $tool (${sources[$tool]}). Install it, put it on PATH, and try again." >&2
        exit 1
    done
}

# The tool behind a --server option.
need_server() {
    if [[ " $* " == *[\ =,]mysql[\ ,]* ]]; then need mysqld; fi
    need mariadbd
}

# The vendors' client, dump and binlog programs for the servers behind a --server option.
need_clients() {
    if [[ " $* " == *[\ =,]mysql[\ ,]* ]]; then need mysql mysqldump mysqlbinlog; fi
    need mariadb mariadb-dump mariadb-binlog
}
