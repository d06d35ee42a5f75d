package gpu

import (
	"context"
	"errors"
)

var errNoAnswer = errors.New("NVML does not answer; check the GPU with nvidia-smi")

// line lets one call at a time reach a GPU. A call into NVML cannot be cancelled, and keeps a thread
// for as long as it hangs.
type line struct {
	turn chan struct{} // full while somebody waits for an answer
	last chan struct{} // closed when the latest call has returned
}

func newLine() *line {
	l := &line{turn: make(chan struct{}, 1), last: make(chan struct{})}
	close(l.last)
	return l
}

// ask waits for call until ctx ends. While a call that was given up has not returned, it fails at once.
func ask[T any](ctx context.Context, l *line, call func() (T, error)) (T, error) {
	var none T
	select {
	case l.turn <- struct{}{}:
		defer func() { <-l.turn }()
	case <-ctx.Done():
	}
	if ctx.Err() != nil {
		return none, errNoAnswer
	}
	select {
	case <-l.last:
	default:
		return none, errNoAnswer
	}
	var (
		answer T
		err    error
	)
	done := make(chan struct{})
	l.last = done
	go func() {
		defer close(done)
		answer, err = call()
	}()
	select {
	case <-done:
		return answer, err
	case <-ctx.Done():
		return none, errNoAnswer
	}
}
