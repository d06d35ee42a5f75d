package sim

import (
	"slices"
	"time"
)

// What an H200 was seen to do, roughly.
const (
	timeSlice    = 2 * time.Millisecond
	switchTime   = 150 * time.Microsecond
	markTime     = 1300 * time.Nanosecond // of an event
	readingEvery = 200 * time.Millisecond
	readingsKept = 72
)

// work is a kernel or, if it has no cost, an event.
type work struct {
	at, cost time.Duration
	sequence uint64
}

// queue is one process's work on one GPU. Its streams do not overlap.
type queue struct {
	pid      int
	waiting  []work
	spent    time.Duration // on the first of them
	finished uint64        // the sequence number of the latest
	marks    []work        // events that have passed, and when, until the process has been told
}

func (q *queue) isReady(now time.Duration) bool { return len(q.waiting) > 0 && q.waiting[0].at <= now }

// reading is the whole card's busy time in one period. Like the real driver's, it names only the
// process that was on the card last.
type reading struct {
	end, busy time.Duration
	pid       int
	byPID     map[int]time.Duration // the truth, for tests
}

// engine gives a GPU's time to its queues in turn.
type engine struct {
	now      time.Duration
	queues   []*queue
	current  *queue
	resumeAt time.Duration // when the switch to it is over
	sliceEnd time.Duration
	open     reading
	readings []reading
}

func newEngine(now time.Duration) *engine {
	return &engine{now: now, open: reading{end: now + readingEvery, byPID: map[int]time.Duration{}}}
}

// step goes to the next thing that happens, but not past limit.
func (e *engine) step(limit time.Duration) {
	limit = min(limit, e.open.end)
	if e.current == nil || !e.current.isReady(e.now) || e.now >= e.sliceEnd {
		e.schedule()
	}
	switch q := e.current; {
	case q == nil || !q.isReady(e.now):
		for _, q := range e.queues {
			if len(q.waiting) > 0 {
				limit = min(limit, q.waiting[0].at)
			}
		}
		e.now = limit
	case e.now < e.resumeAt:
		e.spend(min(limit, e.resumeAt) - e.now)
	default:
		e.run(q, min(limit, e.sliceEnd))
	}
	if e.now == e.open.end {
		e.readings = append(e.readings, e.open)
		e.open = reading{end: e.now + readingEvery, pid: e.open.pid, byPID: map[int]time.Duration{}}
	}
}

func (e *engine) schedule() {
	after := slices.Index(e.queues, e.current) + 1
	for i := range e.queues {
		if q := e.queues[(after+i)%len(e.queues)]; q.isReady(e.now) {
			if e.resumeAt = e.now; q != e.current {
				e.resumeAt += switchTime
			}
			e.current, e.sliceEnd, e.open.pid = q, e.resumeAt+timeSlice, q.pid
			return
		}
	}
}

func (e *engine) spend(d time.Duration) {
	e.now += d
	e.open.busy += d
}

func (e *engine) run(q *queue, limit time.Duration) {
	w := q.waiting[0]
	needs := max(w.cost, markTime)
	d := min(needs-q.spent, limit-e.now)
	e.spend(d)
	e.open.byPID[q.pid] += d
	if q.spent += d; q.spent < needs {
		return
	}
	q.waiting, q.spent, q.finished = q.waiting[1:], 0, w.sequence
	if w.cost == 0 {
		q.marks = append(q.marks, work{at: e.now, sequence: w.sequence})
	}
}

func (e *engine) runUntil(instant time.Duration) {
	for e.now < instant {
		e.step(instant)
	}
}

// Share returns the part of GPU 0's time that some processes had between two instants of the virtual
// clock, which starts at 0.
func (s *Simulator) Share(from, to time.Duration, pids ...int) float64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	var had time.Duration
	for _, r := range s.driver.cards[0].engine.readings {
		for _, pid := range pids {
			if r.end > virtualStart+from && r.end <= virtualStart+to {
				had += r.byPID[pid]
			}
		}
	}
	return float64(had) / float64(to-from)
}
