#!/bin/bash
# Stands in for Debian's helper under install-packages: an init script is registered as disabled.
[[ $2 != defaults ]] || set -- "$1" defaults-disabled
exec /usr/sbin/update-rc.d "$@"
