package placement

import (
	"io/fs"
	"path"
	"strconv"
	"strings"
)

// NodesOf returns the NUMA nodes that have any of some CPUs, listed as in a cpuset: 0-3,8. sys is /sys.
func NodesOf(sys fs.FS, cpus string) (nodes []int) {
	wanted := spans(cpus)
	if len(wanted) == 0 {
		return nil
	}
	files, _ := fs.Glob(sys, "devices/system/node/node*/cpulist") // the pattern is valid
	for _, file := range files {
		list, _ := fs.ReadFile(sys, file) // a preference is no reason to fail
		node, err := strconv.Atoi(strings.TrimPrefix(path.Base(path.Dir(file)), "node"))
		if err == nil && overlap(wanted, spans(string(list))) {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

type span struct{ first, last int }

func spans(list string) (found []span) {
	for item := range strings.SplitSeq(list, ",") {
		from, to, isRange := strings.Cut(strings.TrimSpace(item), "-")
		if !isRange {
			to = from
		}
		first, badFirst := strconv.Atoi(from)
		last, badLast := strconv.Atoi(to)
		if badFirst == nil && badLast == nil {
			found = append(found, span{first, last})
		}
	}
	return found
}

func overlap(some, others []span) bool {
	for _, a := range some {
		for _, b := range others {
			if a.first <= b.last && b.first <= a.last {
				return true
			}
		}
	}
	return false
}
