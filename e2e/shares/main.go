// Command shares measures how well compute shares and priorities hold on a real GPU, beside the bare driver and
// optionally a peer library. It wants the first GPU to itself, and prints Markdown.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"time"

	"github.com/gpufence/gpufence/e2e/rig"
)

type options struct {
	python, peer, peerEnv, chart, only string
	window                             time.Duration
}

// trial is one row of a table: the tenants that share the GPU, and how to measure them.
type trial struct {
	table   *table
	tenants []tenant
	run     func(*bench, trial)
}

func (t trial) name() string { return fmt.Sprint(t.table.name, ": ", describe(t.tenants)) }

func main() {
	var o options
	flag.StringVar(&o.python, "python", "python3", "the `interpreter` that has PyTorch, torchvision and transformers")
	flag.StringVar(&o.peer, "peer", "", "the `path` of another preload library to measure")
	flag.StringVar(&o.peerEnv, "peer-env",
		"CUDA_DEVICE_MEMORY_LIMIT=16g CUDA_DEVICE_SM_LIMIT=30 GPU_CORE_UTILIZATION_POLICY=force LIBCUDA_LOG_LEVEL=0",
		"the `variables` that give the peer 16 GiB and 30%")
	flag.StringVar(&o.chart, "chart", "", "draw the fences in company into this SVG `file`")
	flag.StringVar(&o.only, "run", "",
		"run only the rows that match this `pattern`, as in 'company: resnet 70'; the tables are "+
			"company, lend, priority, speed, alone, start and peer")
	flag.DurationVar(&o.window, "window", 3*time.Second, "how long to measure most rows; a service takes longer")
	flag.Parse()
	if err := run(o); err != nil {
		fmt.Fprintln(os.Stderr, "shares:", err)
		os.Exit(1)
	}
}

func run(o options) error {
	pattern, err := regexp.Compile(o.only)
	if err != nil {
		return err
	}
	// Company comes first, so that the library has timed nothing on an idle GPU before.
	trials := slices.Concat(companyTrials(), priorityTrials(), speedTrials(), aloneTrials(o.peer != ""))
	trials = slices.DeleteFunc(trials, func(t trial) bool { return !pattern.MatchString(t.name()) })
	card, err := rig.OpenCard()
	if err != nil {
		return err
	}
	if card.IsSimulated() {
		return errors.New("this needs a real GPU; make test runs the controller on the simulator")
	}
	r, err := rig.New()
	if err != nil {
		return err
	}
	defer r.Close()
	r.Env = []string{card.Only(), "PYTHONDONTWRITEBYTECODE=1"}
	b, err := newBench(r, o, card, trials)
	if err != nil {
		return err
	}
	fmt.Printf("Running on %s.\n", card.Describe())
	for _, t := range trials {
		t.run(b, t)
		if err := b.err(); err != nil {
			return fmt.Errorf("%s: %w", t.name(), err)
		}
	}
	if o.chart == "" {
		return nil
	}
	return os.WriteFile(o.chart, chart(b.bars), 0o644)
}
