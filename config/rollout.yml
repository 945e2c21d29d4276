# An Ansible playbook that updates a fleet ring by ring, and stops at the first ring that fails.
#
#   ansible-playbook -i inventory rollout.yml -e 'update="apt-get install -y edge"'
#
# `inventory` is a script that runs `vsup controller inventory "$@"`.
- name: Roll an update out
  hosts: branches
  serial: [1, 5%, 25%]
  any_errors_fatal: true
  gather_facts: false
  vars:
    # Long enough for a bad release to crash, and for a good one to come back.
    soak_seconds: 120
    gate_wait: 10m
  tasks:
    - name: Update the box
      ansible.builtin.raw: "{{ update }}"

    - name: Let the update run
      ansible.builtin.pause:
        seconds: "{{ soak_seconds }}"

    - name: Wait until the ring is healthy and rescuable
      ansible.builtin.command:
        argv: "{{ ['vsup', 'controller', 'gate', '--wait', gate_wait] + ring }}"
      vars:
        ring: "{{ ansible_play_batch | map('extract', hostvars, 'vsup_id') | list }}"
      delegate_to: localhost
      run_once: true
      changed_when: false
