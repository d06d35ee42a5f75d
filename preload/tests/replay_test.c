// Replays a trace from the real driver (e2e/record/trace.h), given on stdin, through the gate.
#include "../../e2e/record/trace.h"
#include "fake_driver.h"
#include <string.h>
#include <unistd.h>

enum {
    MAX_FD = 4096,
    MAX_PARAMS = 4096,
};

struct state {
    _Alignas(8) uint8_t body[sizeof(struct rm_heap)];
    _Alignas(8) uint8_t params[MAX_PARAMS];
};

struct event {
    int fd;
    unsigned number, size;
    struct state asked, answered;
};

static char **lines;
static size_t line_count, now;
static struct event current;
static void *current_body;
static bool reached_driver;
static int files[MAX_FD];

static void from_hex(const char *hex, uint8_t *bytes, size_t room) {
    CHECK(hex && strlen(hex) <= 2 * room);
    for (size_t i = 0; hex[2 * i] > ' '; i++)
        bytes[i] = (uint8_t)strtoul((char[]){hex[2 * i], hex[2 * i + 1], 0}, NULL, 16);
}

static bool parse(const char *line, struct event *event) {
    if (strncmp(line, "ioctl ", 6) != 0)
        return false;
    char *copy = strdup(line + 6);
    char *rest = copy;
    CHECK(copy);
    *event = (struct event){0};
    event->fd = (int)strtol(strsep(&rest, " "), NULL, 10);
    event->number = (unsigned)strtoul(strsep(&rest, " "), NULL, 16);
    event->size = (unsigned)strtoul(strsep(&rest, " "), NULL, 10);
    from_hex(strsep(&rest, " "), event->asked.body, sizeof event->asked.body);
    from_hex(strsep(&rest, " "), event->asked.params, MAX_PARAMS);
    from_hex(strsep(&rest, " "), event->answered.body, sizeof event->answered.body);
    from_hex(strsep(&rest, "\n"), event->answered.params, MAX_PARAMS);
    free(copy);
    return true;
}

static int file_for(int recorded) {
    CHECK(recorded >= 0 && recorded < MAX_FD);
    if (!files[recorded])
        files[recorded] = open_control_file();
    return files[recorded];
}

// Puts a recorded state into a live request, whose pointer and descriptor are this process's.
static void load(const struct event *event, const struct state *state, void *body) {
    struct rm_control *control = body;
    void *params = control->params;
    memcpy(body, state->body, event->size);
    if (event->number != RM_ALLOC && event->number != RM_CONTROL)
        return;
    control->params = params;
    struct nested nested = nested_in(event->number, body);
    if (!nested.size)
        return;
    memcpy(nested.data, state->params, nested.size);
    int *fd = nested.data;
    uint32_t command = event->number == RM_CONTROL ? control->command : 0;
    if (command == RM_EXPORT_OBJECT)
        fd = &((struct rm_export_object *)nested.data)->fd;
    if (command >> 8 == RM_EXPORT_OBJECT >> 8)
        *fd = file_for(*fd);
}

// The trace was recorded below the gate, so it has the gate's own questions too. The nearest
// recording of the same question answers each.
static int recorded_driver(int fd, unsigned long request, void *body) {
    (void)fd, (void)request;
    if (body == current_body) {
        reached_driver = true;
        load(&current, &current.answered, body);
        return 0;
    }
    const struct rm_control *query = body;
    static struct event event;
    for (size_t distance = 0; distance < 2 * line_count; distance++) {
        size_t at = distance % 2 ? now - distance / 2 - 1 : now + distance / 2;
        if (at < line_count && parse(lines[at], &event) && event.number == RM_CONTROL &&
            !memcmp(event.asked.body, query, offsetof(struct rm_control, params)) &&
            !memcmp(event.asked.params, query->params, query->size)) {
            load(&event, &event.answered, body);
            return 0;
        }
    }
    fail(__FILE__, __LINE__, "line %zu: the driver was never asked 0x%x", now + 1, query->command);
}

// Returns whether the gate let the request through.
static bool replay_request(void) {
    static struct state live;
    struct rm_control *control = current_body = live.body;
    const struct rm_control *recorded = (const struct rm_control *)current.asked.body;
    struct rm_fb_info by_pointer = {64, (struct rm_fb_entry *)live.params};
    bool has_list = current.number == RM_CONTROL && recorded->command == RM_FB_GET_INFO;
    control->params = has_list ? (void *)&by_pointer : live.params;
    load(&current, &current.asked, live.body);
    reached_driver = false;
    CHECK(ioctl(file_for(current.fd), RM_REQUEST(current.number, current.size), live.body) == 0);

    if (has_list || (current.number == RM_CONTROL && recorded->command == RM_FB_GET_INFO_V2)) {
        const struct rm_fb_entry *entries = (void *)(live.params + (has_list ? 0 : 4));
        for (int i = 0; i < 64; i++) {
            if (entries[i].index >= RM_FB_RAM_SIZE && entries[i].index <= RM_FB_HEAP_SIZE)
                CHECK_EQUAL(entries[i].kib * KIB, limits->gpus[0].memory);
        }
    }
    return reached_driver;
}

// Returns whether it got to the end without a refusal.
static bool replay(void) {
    unsigned comparisons = 0;
    for (now = 0; now < line_count; now++) {
        const char *value = strchr(lines[now], ' ');
        CHECK(value);
        char *rest = NULL;
        uint64_t number = strtoull(value, &rest, 10);
        if (parse(lines[now], &current)) {
            if (!replay_request())
                return false;
        } else if (!strncmp(lines[now], "gpu ", 4)) {
            from_hex(value + 1, limits->gpus[0].uuid, UUID_SIZE + 1);
        } else if (!strncmp(lines[now], "dup ", 4)) {
            CHECK(dup2(file_for((int)number), file_for((int)strtol(rest, NULL, 10))) >= 0);
        } else if (!strncmp(lines[now], "close ", 6)) {
            close(file_for((int)number));
            files[number] = 0;
        } else if (charged(0) > number + 2 * MIB || charged(0) + 2 * MIB < number) {
            fail(__FILE__, __LINE__, "line %zu: the ledger has %" PRIu64 ", NVML had %" PRIu64,
                 now + 1, charged(0), number);
        } else {
            comparisons++;
        }
    }
    CHECK(comparisons > 0);
    return true;
}

static void replay_with_room(void) {
    CHECK(replay());
}

static void replay_one_page_short(void) {
    CHECK(!replay());
    CHECK_EQUAL(ledger->gpus[0].refusals, 1);
}

TEST(replay_a_trace) {
    size_t capacity = 0;
    char *line = NULL;
    for (; getline(&line, &capacity, stdin) > 0; line = NULL) {
        CHECK((lines = realloc(lines, (line_count + 1) * sizeof(char *))));
        lines[line_count++] = line;
    }
    free(line);
    below_the_gate = recorded_driver;
    limits->gpus[0].memory = 4096 * MIB;
    in_child(replay_with_room);
    limits->gpus[0].memory = (ledger->gpus[0].peak - 1) * REGION_PAGE;
    in_child(replay_one_page_short);
}
