// A library for LD_PRELOAD. It gives FUSE_NOTIFY_RESEND a code that no kernel knows, so that the kernel refuses it
// as those before Linux 6.9 do.
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t write(int descriptor, const void *bytes, size_t len) {
    static const uint32_t resend[4] = {16, 7, 0, 0}, unknown[4] = {16, 9999, 0, 0};
    int is_resend = len == sizeof resend && memcmp(bytes, resend, len) == 0;
    return syscall(SYS_write, descriptor, is_resend ? unknown : bytes, len);
}
