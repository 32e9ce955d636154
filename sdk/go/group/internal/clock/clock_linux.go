package clock

import (
	"syscall"
	"unsafe"
)

const clockBoottime = 7

// Now reads CLOCK_BOOTTIME.
func Now() Moment {
	var now syscall.Timespec
	if _, _, errno := syscall.RawSyscall(syscall.SYS_CLOCK_GETTIME, clockBoottime, uintptr(unsafe.Pointer(&now)), 0); errno != 0 {
		panic("watchd: a lease needs CLOCK_BOOTTIME, which cannot be read: " + errno.Error())
	}
	return Moment(now.Nano())
}
