package cluster

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpufence/gpufence/e2e/probe"
	"github.com/gpufence/gpufence/e2e/rig"
	"github.com/gpufence/gpufence/e2e/sim"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/size"
)

const claimSpecs = "/var/run/cdi/gpufence.io-claim_*"

// nodeValues are draValues for a cluster with a real node.
var nodeValues = append([]string{"config.sweepInterval=1s"}, draValues...)

// startDRACluster starts the newest Kubernetes on two GPUs of 16Gi and two of 32Gi. Each has 256Mi less to use.
func startDRACluster(t *testing.T, r *rig.Rig) *cluster {
	c := newCluster(t, r, r.Path(newestServers))
	c.startNode(t, []sim.GPU{{}, {}, {Memory: 32 * size.GiB}, {Memory: 32 * size.GiB}})
	return c
}

// Each step starts and ends with no pod.
func TestDRA(t *testing.T) {
	need(t, newRig(t), isBuilt(newRig(t), releasedChart, "released"))
	withDRA(t, func(r *rig.Rig) {
		c := startDRACluster(t, r)
		defer c.describeFailure(t)
		c.movesFromTheRelease(t)
		c.runSteps(t, []step{
			{"limits are booked and held", c.booksLimits},
			{"a pod that fits no GPU waits", c.leavesFragmentsPending},
			{"three pods share a claim", c.sharesClaims},
			{"HAMi's manifests", c.runsHAMi},
			{"init containers, sidecars and annotations", c.claimsOtherContainers},
			{"what is booked outside the scheduler", c.countsOthers},
			{"a sick GPU is tainted", c.taints},
			{"restarts and an upgrade", c.outlastsRestarts},
			{"a reboot", c.outlastsReboots},
			{"fenced without NRI", c.claimsWithoutNRI},
		})
	})
}

// asking returns a container with limits, which are YAML.
func (c *cluster) asking(t *testing.T, name, limits string) *container {
	t.Helper()
	k := c.container(t, name, 0)
	k.limits = parse(t, "{%s}", limits)
	return k
}

// launchAsking creates a pod of one container, and waits for it to run. Its limits and annotations are YAML.
func (c *cluster) launchAsking(t *testing.T, name, limits, annotations string) *container {
	t.Helper()
	k := c.asking(t, "main", limits)
	ok(t, c.post(c.podOf(name, parse(t, "{%s}", annotations), k)))
	k.connect(t)
	return k
}

// hasLimits checks the fence of a pod's container.
func hasLimits(t *testing.T, name string, want ...region.Limit) {
	t.Helper()
	equal(t, "the limits of "+name, fmt.Sprint(limits(t)["default/"+name]), fmt.Sprint(want))
}

func limitOn(index int, memory, compute uint64) region.Limit {
	return region.Limit{GPU: sim.UUID(index), Memory: memory, Compute: compute}
}

// device returns a GPU as the node's slice has it.
func (c *cluster) device(index int) any {
	devices, _ := at(c.slice("node"), "spec devices").([]any)
	for _, device := range devices {
		if shown(device, "attributes uuid string") == sim.UUID(index).String() {
			return device
		}
	}
	return nil
}

func (c *cluster) awaitDevice(t *testing.T, index int, path, want string) {
	t.Helper()
	c.await(t, fmt.Sprintf("GPU %d has %s %s", index, path, want), func() bool {
		return c.device(index) != nil && shown(c.device(index), path) == want
	})
}

func (c *cluster) hasNoFailedPod(t *testing.T) {
	t.Helper()
	for _, p := range c.pods("default") {
		equal(t, p.Metadata.Name+" has failed: "+p.Status.Message, p.Status.Phase == "Failed", false)
	}
}

func (c *cluster) booksLimits(t *testing.T) {
	for path, want := range map[string]string{
		"capacity memory value": "32512Mi", "attributes memoryMiB int": "32512", "attributes numaNode int": "1",
		"attributes architecture string": "Hopper", "attributes driverVersion version": "580.95.5",
	} {
		equal(t, path, shown(c.device(3), path), want)
	}
	k := c.launchAsking(t, "fifth", "gpufence.io/memory: 8Gi, gpufence.io/compute-percent: 20",
		"priority.gpufence.io: high")
	hasLimits(t, "fifth/main", region.Limit{GPU: sim.UUID(0), Memory: 8 * size.GiB, Compute: 200, Priority: true})
	c.holds(t, k, 8*size.GiB)
	environ, err := os.ReadFile(fmt.Sprintf("/proc/%d/environ", k.PID))
	ok(t, err)
	contains(t, string(environ), "NVIDIA_VISIBLE_DEVICES=void", "GPUFENCE_COMPUTE_LIMIT=20%")
	c.awaitEvent(t, "fifth", "GPUMemoryRefused: Container main: was refused 64Mi on "+sim.UUID(0).String())
	contains(t, strings.Join(strings.Fields(c.plugin(t)), " "), "8Gi/16128Mi 20%/100% 1 - "+sim.UUID(0).String())
	contains(t, c.onNode(t, "ps"), "default/fifth/main")
	output, _ := rig.Output(c.Command(nodeCommand("set", "fifth", "--memory=9Gi")...))
	contains(t, output, "change the pod's resources")

	c.launchAsking(t, "two", "gpufence.io/memory: 20Gi, gpufence.io/count: 2", "")
	hasLimits(t, "two/main", limitOn(2, 20*size.GiB, 0), limitOn(3, 20*size.GiB, 0))
	c.launchAsking(t, "quarter", "gpufence.io/millis: 250", "")
	hasLimits(t, "quarter/main", limitOn(0, memoryOf(250), 250))
	c.launchAsking(t, "picked", "gpufence.io/millis: 250", "select.gpufence.io: "+sim.UUID(3).String())
	hasLimits(t, "picked/main", limitOn(3, 8096*size.MiB, 250))
	whole := c.launchAsking(t, "whole", "gpufence.io/compute-percent: 50", "")
	hasLimits(t, "whole/main", limitOn(1, memoryOf(1000), 500))
	c.holds(t, whole, memoryOf(1000))
}

func nodeCommand(args ...string) []string {
	const bin = "/var/lib/gpufence/bin"
	argv := []string{"env", "GPUFENCE_STATE_DIR=" + stateDir, bin + "/gpufence", args[0]}
	return append(append(argv, "--config="+bin+"/config.yaml"), args[1:]...)
}

// onNode runs the gpufence command that the chart has put on the node.
func (c *cluster) onNode(t *testing.T, args ...string) string {
	return c.run(t, nodeCommand(args...)...)
}

func (c *cluster) awaitRunning(t *testing.T, count int) {
	t.Helper()
	c.await(t, fmt.Sprint(count, " pods run"), func() bool {
		running := 0
		for _, p := range c.pods("default") {
			if p.Status.Phase == "Running" {
				running++
			}
		}
		return running == count
	})
}

// leavesFragmentsPending has the two cases in which a node's sum has room and no GPU does.
func (c *cluster) leavesFragmentsPending(t *testing.T) {
	ok(t, c.post(deploymentOf(sleeper(t, "big", "gpufence.io/millis: 700"), gpuCount)))
	c.awaitRunning(t, gpuCount)
	ok(t, c.post(deploymentOf(sleeper(t, "half", "gpufence.io/millis: 500"), 1)))
	_, waiting := c.awaitScheduling(t, "half", 0, 1)
	contains(t, c.plugin(t, "why", waiting[0]), "no GPU fits", "50% of compute wanted, 30% free")
	equal(t, "pods", len(c.pods("default")), gpuCount+1)
	c.hasNoFailedPod(t)
	c.run(t, "kubectl", "scale", "deployment/big", "--replicas=3")
	c.await(t, "the pod that waited runs", func() bool { return c.pod(waiting[0]).Status.Phase == "Running" })
	c.clear(t)

	onSmall := fmt.Sprintf("metadata: {annotations: {select.gpufence.io: '%s,%s'}}", sim.UUID(0), sim.UUID(1))
	// They come one by one, because the scheduler can count a claim twice while it binds that claim's pod.
	for i := range 8 {
		ok(t, c.post(with(t, sleeper(t, fmt.Sprint("quarter", i), "gpufence.io/millis: 250"), "%s", onSmall)))
		c.awaitRunning(t, i+1)
	}
	oneOnEach := map[string]string{}
	for name, found := range limits(t) {
		oneOnEach[found[0].GPU.String()] = strings.Split(name, "/")[1]
	}
	for _, name := range oneOnEach {
		c.run(t, "kubectl", "delete", "pod", name)
	}
	c.await(t, "their fences are gone", func() bool { return len(limits(t)) == 6 })
	ok(t, c.post(deploymentOf(with(t, sleeper(t, "half", "gpufence.io/millis: 500"), "%s", onSmall), 1)))
	c.awaitScheduling(t, "half", 0, 1)
	equal(t, "pods", len(c.pods("default")), 7)
	c.hasNoFailedPod(t)
}

// onClaim describes a pod whose containers use a claim.
func (c *cluster) onClaim(t *testing.T, name, claim string, containers ...*container) object {
	for _, k := range containers {
		k.claim = object{"name": "gpu"}
		if k.name != "main" {
			k.claim["request"] = k.name
		}
	}
	return with(t, c.podOf(name, nil, containers...),
		"spec: {resourceClaims: [{name: gpu, resourceClaimName: %s}]}", claim)
}

func (c *cluster) sharesClaims(t *testing.T) {
	const limit, piece = 10 * size.GiB, 64 * size.MiB
	ok(t, c.post(claimOf(t, "team", "capacity: {requests: {memory: 10Gi, compute: 300}}")))
	var team []*container
	for i := range 3 {
		team = append(team, c.container(t, "main", 0))
		pod := c.onClaim(t, fmt.Sprint("member", i), "team", team[i])
		if i == 2 {
			with(t, pod, "metadata: {annotations: {memory.gpufence.io: 1Gi}}")
		}
		ok(t, c.post(pod))
	}
	for _, k := range team {
		k.connect(t)
		k.Use(k.gpus[0])
		equal(t, "a member's own 2Gi", k.Alloc(2*size.GiB), 0)
	}
	fill := func(members ...*container) {
		t.Helper()
		for _, k := range members {
			k.Fill(piece)
			ok(t, k.Err())
		}
		used, _ := c.sim.Used(0)
		equal(t, "together they have filled the claim, to "+size.Format(used),
			used <= limit && used > limit-piece, true)
	}
	fill(team...)
	hasLimits(t, "team", limitOn(0, limit, 300))
	equal(t, "fences", len(limits(t)), 1)
	c.awaitEvent(t, "member2", `GPURequestIgnored: Container main: memory.gpufence.io="1Gi": ignored, since the claim`)
	contains(t, c.onNode(t, "explain", "member1"), "ResourceClaim", "default/team")
	contains(t, c.plugin(t, "pods"), "member0", "member1", "member2")

	c.run(t, "kubectl", "delete", "pod", "member0")
	fill(team[1:]...)

	// Two requests on one GPU are two shares, and so two fences.
	ok(t, c.post(with(t, claimOf(t, "pair", ""), `spec: {devices: {
		constraints: [{matchAttribute: gpu.gpufence.io/uuid}], requests: [
		{name: one, exactly: {deviceClassName: gpu.gpufence.io, capacity: {requests: {memory: 1G}}}},
		{name: two, exactly: {deviceClassName: gpu.gpufence.io, capacity: {requests: {memory: 2Gi}}}}]}}`)))
	one, two := c.container(t, "one", 0), c.container(t, "two", 0)
	ok(t, c.post(c.onClaim(t, "apart", "pair", one, two)))
	ok(t, c.post(c.onClaim(t, "both", "pair", c.container(t, "main", 0))))
	one.connect(t)
	two.connect(t)
	c.holds(t, one, 954*size.MiB) // as the scheduler rounded it
	c.holds(t, two, 2*size.GiB)
	c.awaitEvent(t, "both", "only one fence")
	equal(t, "the sweep has a finding", strings.Contains(c.events("member1"), "GPUFenceFinding"), false)
}

func (c *cluster) runsHAMi(t *testing.T) {
	k := c.launchAsking(t, "sized", "nvidia.com/gpu: 1, nvidia.com/gpumem: 3000, nvidia.com/gpucores: 30",
		"nvidia.com/use-gputype: 'A100,simulated', nvidia.com/nouse-gpuuuid: "+sim.UUID(0).String())
	hasLimits(t, "sized/main", limitOn(1, 3000*size.MiB, 300))
	c.holds(t, k, 3000*size.MiB)
	c.launchAsking(t, "halves", "nvidia.com/gpu: 2, nvidia.com/gpumem-percentage: 50",
		fmt.Sprintf("nvidia.com/use-gpuuuid: '%s,%s'", sim.UUID(2), sim.UUID(3)))
	hasLimits(t, "halves/main", limitOn(2, 16224*size.MiB, 0), limitOn(3, 16224*size.MiB, 0))
	c.launchAsking(t, "whole", "nvidia.com/gpu: 1", "")
	hasLimits(t, "whole/main", limitOn(0, memoryOf(1000), 0))
	ok(t, c.post(annotated(t, "nvidia.com/gpumem: 1000", "nvidia.com/nouse-gputype: Simulated")))
	c.awaitScheduling(t, "trial", 0, 1)
}

func (c *cluster) claimsOtherContainers(t *testing.T) {
	first := c.asking(t, "init", "gpufence.io/memory: 6Gi")
	sidecar := c.asking(t, "init-sidecar", "gpufence.io/memory: 2Gi")
	main := c.asking(t, "main", "gpufence.io/memory: 6Gi")
	proxy := c.container(t, "proxy", 0)
	annotations := object{"memory.gpufence.io/container.init": "1Gi", "memory.gpufence.io/container.main": "8Gi"}
	ok(t, c.post(c.podOf("four", annotations, first, sidecar, main, proxy)))
	first.connect(t)
	c.holds(t, first, size.GiB)
	first.Exit()
	for _, k := range []*container{sidecar, main, proxy} {
		k.connect(t)
	}
	c.holds(t, sidecar, 2*size.GiB)
	c.holds(t, main, 6*size.GiB)
	equal(t, "the proxy has a GPU or a fence", len(proxy.gpus) > 0 || proxy.has(region.MountDir), false)
	equal(t, "fences", len(limits(t)), 2)
	const lowered = `memory.gpufence.io/container.main="8Gi": lowered to 6Gi`
	c.awaitEvent(t, "four", "GPURequestLowered: Container main: "+lowered)
	contains(t, c.onNode(t, "explain", "four/main"), lowered)

	main.Kill()
	main.connect(t)
	c.holds(t, main, 6*size.GiB)

	// A privileged container has every device node, and a limit on one GPU only.
	privileged := c.asking(t, "main", "gpufence.io/memory: 20Gi")
	pod := c.podOf("privileged", nil, privileged)
	at(pod, "spec").(object)["containers"].([]object)[0]["securityContext"] = object{"privileged": true}
	ok(t, c.post(pod))
	privileged.connect(t)
	hasLimits(t, "privileged/main", limitOn(2, 20*size.GiB, 0))
	equal(t, "a context on another GPU", privileged.Try("cuInit", 0).Status() == 0 &&
		privileged.Try("cuDevicePrimaryCtxRetain", probe.Out, 1).Status() == 0, false)
}

// countsOthers has gpufence run on the node take its part of a GPU, which the scheduler cannot see.
func (c *cluster) countsOthers(t *testing.T) {
	run := func(memory string) []string {
		return nodeCommand("run", "--devices=0", "--memory="+memory, "--compute=40%", "--", "sleep", "infinity")
	}
	onFirst := "select.gpufence.io: " + sim.UUID(0).String()

	// The scheduler books the GPU, and the node gives it away before kubelet has prepared the claim.
	c.jobs["kubelet"].Stop(os.Kill)
	ok(t, c.post(annotated(t, "gpufence.io/memory: 8Gi", onFirst)))
	c.awaitScheduling(t, "trial", 1, 0)
	job, err := c.Start(c.Command(run("12Gi")...))
	ok(t, err)
	c.awaitDevice(t, 0, "capacity memory value", "3840Mi")
	c.awaitDevice(t, 0, "capacity compute value", "600")
	c.restart(t, "kubelet")
	c.awaitEvent(t, "trial", "8Gi wanted, 3840Mi free")
	specs, _ := filepath.Glob(claimSpecs)
	equal(t, "fences and specs after a refusal", fmt.Sprint(len(limits(t)), len(specs)), "1 0")
	ok(t, c.post(with(t, annotated(t, "gpufence.io/memory: 4Gi", onFirst), "metadata: {name: late}")))
	c.awaitScheduling(t, "late", 0, 1)

	job.Stop(os.Interrupt)
	c.awaitRunning(t, 2)
	c.hasNoFailedPod(t)
	output, err := rig.Output(c.Command(run("4Gi")...))
	equal(t, "placement booked what the claims have", err == nil, false)
	contains(t, output, "12Gi is reserved")
}

func (c *cluster) taints(t *testing.T) {
	k := c.launchAsking(t, "before", "gpufence.io/memory: 4Gi", "")
	c.sim.SetMode(0, sim.Prohibited)
	c.sim.SetMode(1, sim.Lost)
	for _, index := range []int{0, 1} {
		c.awaitDevice(t, index, "taints key", "[gpu.gpufence.io/unhealthy]")
	}
	equal(t, "a new pod's GPU", fmt.Sprint(c.launchAsking(t, "after", "gpufence.io/memory: 4Gi", "").gpus), "[2]")
	c.await(t, "the first pod's status says what is wrong", func() bool {
		return strings.Contains(shown(c.read("/api/v1/namespaces/default/pods/before"),
			"status containerStatuses allocatedResourcesStatus"), "Prohibited")
	})
	equal(t, "it still runs", k.has(region.MountDir), true)
	for _, index := range []int{0, 1} {
		c.sim.SetMode(index, sim.Normal)
	}
	for _, index := range []int{0, 1} {
		c.awaitDevice(t, index, "taints", "<nil>")
	}
}

func (c *cluster) claimsWithoutNRI(t *testing.T) {
	c.setNRI(t, false)
	k := c.launchAsking(t, "alone", "gpufence.io/memory: 4Gi", "")
	c.holds(t, k, 4*size.GiB)
	c.awaitEvent(t, "alone", "GPUMemoryRefused")
}
