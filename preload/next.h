// The definitions that the library's exports stand in front of.
#pragma once

int next_ioctl(int fd, unsigned long request, void *arg);
int next_close(int fd);
