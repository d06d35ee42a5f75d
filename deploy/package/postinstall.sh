#!/bin/sh
# The plugin is not restarted: a container that is created while it is away starts unfenced.
set -eu

if [ -d "${DPKG_ROOT:-}/run/systemd/system" ]; then
	systemctl daemon-reload || true
	if systemctl is-active --quiet gpufence-nri; then
		echo "gpufence: the old plugin runs until you run: systemctl restart gpufence-nri"
	fi
fi
