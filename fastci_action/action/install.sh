# install.sh PYTHON FOLDER SOURCE: installs FastCI from SOURCE into a new environment in FOLDER.
python=$1 own=$2 source=$3
path_of() { "$own/bin/python" -I -c "import sysconfig; print(sysconfig.get_path('$1'))"; }
pip_install() {
  runs_pip=$1
  shift
  "$runs_pip" -I -m pip install --quiet --disable-pip-version-check --no-warn-conflicts \
    --no-compile "$@" "$source" # most of SciPy is never imported
}

"$python" -I -m venv --clear --without-pip "$own"
# The quickest first. uv makes environments without pip, and Debian's Python has no ensurepip.
if "$python" -I -c 'import pip' 2> /dev/null; then
  pip_install "$python" --target "$(path_of purelib)"
elif "$own/bin/python" -I -m ensurepip > /dev/null 2>&1; then
  pip_install "$own/bin/python"
else
  uv pip install --quiet --no-config --link-mode copy --python "$own/bin/python" "$source"
fi
# Tests may be set to write no bytecode, and each of their processes loads these.
"$own/bin/python" -I -m compileall -q "$(path_of purelib)"/*/injected
ln -s "$(path_of stdlib)" "$own/stdlib" # so that its fingerprint is taken too
