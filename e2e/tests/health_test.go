package tests

import (
	"net"
	"net/http"
	"syscall"
	"testing"

	"github.com/gpufence/gpufence/e2e/rig"
)

func (w *world) endpoint(node *rig.Node) rig.Endpoint {
	w.Helper()
	endpoint, err := rig.EndpointOf(node.Plugin)
	w.ok(err)
	return endpoint
}

func (w *world) answers(endpoint rig.Endpoint, path string, want int) {
	w.Helper()
	w.eventually(path+" answers "+http.StatusText(want), func() bool {
		status, _, err := endpoint.Get(path)
		w.ok(err)
		return status == want
	})
}

func TestATakenPortStopsNoFenceAndReadinessFollowsTheRuntime(t *testing.T) {
	w := newWorld(t)
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	w.ok(err)
	node := w.node(rig.NodeOptions{Config: "metricsAddress: " + taken.Addr().String()})
	w.logged(node, "not serving metrics")
	p, _ := w.container(node, limited("1Gi"))
	w.holds(p, gib)
	w.ok(taken.Close())

	endpoint := w.endpoint(node)
	w.answers(endpoint, "/readyz", http.StatusOK)
	node.Containerd.Stop(syscall.SIGKILL)
	w.answers(endpoint, "/readyz", http.StatusServiceUnavailable)
	w.answers(endpoint, "/healthz", http.StatusOK)
	w.ok(node.StartContainerd())
	w.answers(endpoint, "/readyz", http.StatusOK)
}
