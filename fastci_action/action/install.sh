# install.sh PYTHON FOLDER SOURCE: installs FastCI from SOURCE into a new environment in FOLDER.
python=$1 own=$2 source=$3
path_of() { "$own/bin/python" -I -c "import sysconfig; print(sysconfig.get_path('$1'))"; }

# Debian and Ubuntu ship Python without ensurepip, and uv makes environments without pip.
if "$python" -I -m venv --clear "$own" > /dev/null 2>&1; then
  "$own/bin/python" -I -m pip install --quiet --disable-pip-version-check "$source"
else
  "$python" -I -m venv --clear --without-pip "$own"
  if command -v uv > /dev/null; then
    uv pip install --quiet --no-config --link-mode copy --python "$own/bin/python" "$source"
  else
    "$python" -I -m pip install --quiet --disable-pip-version-check --no-warn-conflicts \
      --target "$(path_of purelib)" "$source"
  fi
fi
ln -s "$(path_of stdlib)" "$own/stdlib" # so that its fingerprint is taken too
