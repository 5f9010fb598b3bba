"""The administrator's commands, one to a module. They may run as root."""
