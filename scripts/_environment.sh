# Sourced by demo.sh and test.sh.
#
# prepare FOLDER [EXTRAS] sets $python to that of a virtual environment in which this checkout is
# installed. MDPIPE_VENV replaces the folder, and PYTHON the interpreter that makes it.

root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)"

prepare() {
    local folder="${MDPIPE_VENV:-$root/$1}" extras="${2:-}" maker="${PYTHON:-python3}"
    [[ "$folder" = /* ]] || folder="$PWD/$folder"
    python="$folder/bin/python"
    # Written last, so that an install which was cut short is done again.
    local stamp="$folder/installed$extras" wanted
    wanted="$root $(cat "$root/setup.cfg" "$root/mdpipe/_kernels/_native.c" | cksum)"
    if [[ -x "$python" && -f "$stamp" && "$(cat "$stamp")" = "$wanted" ]]; then
        return
    fi
    echo "Installing mdpipe$extras into $folder" >&2
    if [[ ! -x "$python" || ! -x "$folder/bin/pip" ]]; then
        "$maker" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || {
            echo "mdpipe needs Python 3.10 or later, and $maker is not one; name one in PYTHON" >&2
            exit 1
        }
        "$maker" -m venv "$folder"
    fi
    (cd "$root" && "$python" -m pip install --quiet -e ".$extras" >&2)
    # An editable install compiles nothing, and every pipeline starts new interpreters.
    "$python" -m compileall -q "$root/mdpipe" >&2 || true
    echo "$wanted" > "$stamp"
}
