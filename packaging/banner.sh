#!/bin/sh
# Sourced at login: says so if the branch is in maintenance mode.

if [ -t 1 ] && [ -x /usr/bin/vsup ]; then
    # A hung supervisor must not hold up the login of whoever came to mend it.
    vsup_status=$(timeout 3 /usr/bin/vsup status 2>/dev/null) || case $? in
    2) printf '\n*** This branch is in maintenance mode ***\n\n%s\n\n' "$vsup_status" ;;
    esac
    unset vsup_status
fi
