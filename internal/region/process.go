package region

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// Process names one process for good: a PID is used again, but not within a clock tick.
type Process struct {
	PID     int    `json:"pid"`
	Started uint64 `json:"started"` // in ticks since boot
}

// FindProcess returns the living process that has a PID.
func FindProcess(pid int) (Process, error) {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return Process{}, fmt.Errorf("find process %d: %w", pid, err)
	}
	// These count from the end of the command's name, which can hold anything.
	const state, threads, started = 0, 17, 19
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	if len(fields) <= started || fields[state] == "Z" && fields[threads] == "1" {
		return Process{}, fmt.Errorf("process %d has ended", pid)
	}
	ticks, err := strconv.ParseUint(fields[started], 10, 64)
	return Process{pid, ticks}, err
}

// IsAlive reports whether the process has yet to end.
func (p Process) IsAlive() bool {
	found, err := FindProcess(p.PID)
	return err == nil && found == p
}
