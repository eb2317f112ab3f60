#!/bin/sh
# Stands in for Debian's helper under install-packages: no service is started, stopped or restarted.
exit 0
