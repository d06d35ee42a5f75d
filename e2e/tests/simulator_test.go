package tests

import (
	"testing"

	"github.com/gpufence/gpufence/e2e/sim"
	"github.com/gpufence/gpufence/internal/region"
)

// These tests are of the simulator itself. A fault in it would look like one in the library.

// loadWithEarlyEnds runs a load in which some reads of the simulator's answers report the end of the connection.
// They are chosen as by strace's "when". The load keeps the PID of the command.
func (w *virtualWorld) loadWithEarlyEnds(reads string) load {
	w.Helper()
	w.needProgram("strace")
	strace := []string{"strace", "-D", "-o", "/dev/null", "-e", "inject=recvmsg:retval=0:when=" + reads}
	return w.load(w.fence(30, region.Policy{}), manyKinds, 0, brief, strace...)
}

func TestAnAnswerThatArrivesWithTheEndOfItsConnectionIsRead(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
	w.gets(30, 1, warm, brief, w.loadWithEarlyEnds("1+2"))
}

func TestOnTheVirtualClockALostAnswerEndsTheProcess(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
	l := w.loadWithEarlyEnds("1000+")
	<-l.Done
	equal(w.world, "exit status", l.Cmd.ProcessState.ExitCode(), 1)
	w.hasLine(l.Log.String(), "simulated GPU: a request on the virtual clock got no answer")
}
