#!/bin/sh
# Usage: find_python.sh VERSION...
# Prints the path of an interpreter of one of those versions. $PYTHON, if set, is the only candidate.

print_if_supported() {
    "$1" -c 'import sys; assert "%d.%d" % sys.version_info[:2] in sys.argv[1].split(); print(sys.executable)' \
        "$versions" 2>/dev/null && exit 0
}

versions="$*"
# Outside the checkout, pyenv's shims ignore .python-version, whose version may not be installed.
try_candidate() {
    print_if_supported "$1"
    (cd / && print_if_supported "$1") && exit 0
}

if [ -n "${PYTHON:-}" ]; then
    try_candidate "$PYTHON"
    echo "PYTHON=$PYTHON is not a supported interpreter." >&2
else
    try_candidate python3
    for version in "$@"; do
        try_candidate "python$version"
        try_candidate "$(uv python find --no-project --system "$version" 2>/dev/null)"
    done
fi
echo "This target requires Python $(echo "$versions" | sed 's/ / or /g'). Install it with 'uv python install $1'," \
    "with 'pyenv install $1' or from python.org, or pass PYTHON=/path/to/python$1 to make." >&2
exit 1
