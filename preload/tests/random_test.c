// Seeded random use of the gate: against a model, from threads, and with noise for requests.
#include "fake_driver.h"
#include <pthread.h>
#include <string.h>

enum {
    HANDLES = 24,
    THREADS = 4,
};

// Each handle names a piece of memory by number, and the pieces' sizes say what must be charged.
struct model {
    unsigned piece[HANDLES];
    uint64_t bytes[HANDLES];
};

static uint64_t model_total(const struct model *model) {
    uint64_t total = 0;
    for (int i = 0; i < HANDLES; i++) {
        bool counted = false;
        for (int j = 0; j < i; j++)
            counted |= model->piece[j] == model->piece[i];
        total += counted || !model->piece[i] ? 0 : model->bytes[i];
    }
    return total;
}

static void random_step(struct model *model, uint32_t client, unsigned step, uint64_t *seed,
                        bool alone) {
    uint32_t at = (uint32_t)(next_random(seed) % HANDLES);
    uint32_t from = (uint32_t)(next_random(seed) % HANDLES);
    uint64_t bytes = (1 + next_random(seed) % 6) * 2 * MIB;
    uint64_t choice = next_random(seed) % 100;
    bool fails = next_random(seed) % 8 == 0;
    fake.status = fails ? 0x1f : RM_OK;
    if (choice == 0) {
        if (release(client, from % 2 ? client : DEVICE) == RM_OK)
            *model = (struct model){0};
    } else if (model->piece[at]) {
        if (release(client, at + 1) == RM_OK)
            model->piece[at] = 0;
    } else if (choice < 30) {
        if (duplicate(client, at + 1, client, from + 1) == RM_OK) {
            model->piece[at] = model->piece[from];
            model->bytes[at] = model->bytes[from];
        }
    } else {
        uint32_t status = allocate_in(client, DEVICE, at + 1, bytes);
        if (alone)
            CHECK_EQUAL(status == RM_NO_MEMORY, model_total(model) + bytes > 64 * MIB);
        model->piece[at] = status == RM_OK ? step : 0;
        model->bytes[at] = bytes;
    }
    fake.status = RM_OK;
}

TEST(the_ledger_follows_a_model) {
    start_driver();
    struct model model = {0};
    uint64_t seed = 1;
    for (unsigned step = 1; step <= 20000; step++) {
        random_step(&model, CLIENT, step, &seed, true);
        CHECK_EQUAL(charged(0), model_total(&model));
    }
    CHECK(ledger->gpus[0].refusals > 100);
}

static struct model models[THREADS];

static void *run_thread(void *model) {
    uint64_t seed = (uint64_t)((struct model *)model - models);
    uint32_t client = CLIENT + (uint32_t)seed;
    for (unsigned step = 1; step <= 5000; step++)
        random_step(model, client, step, &seed, false);
    return NULL;
}

TEST(threads_keep_the_books_right) {
    start_driver();
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, run_thread, &models[i]) == 0);
    uint64_t total = 0;
    for (int i = 0; i < THREADS; i++) {
        CHECK(pthread_join(threads[i], NULL) == 0);
        total += model_total(&models[i]);
    }
    CHECK_EQUAL(charged(0), total);
    CHECK(ledger->gpus[0].peak * REGION_PAGE <= 64 * MIB);
}

static void fill_with_noise(void *buffer, size_t size, uint64_t *seed) {
    static const uint32_t likely[] = {0, 0,  0,    1,    2,    3,      5,
                                      6, 14, 0x40, 0x80, 0x41, DEVICE, 1 << 20};
    for (size_t i = 0; i < size / 4; i++) {
        uint64_t r = next_random(seed);
        ((uint32_t *)buffer)[i] = r % 8 ? likely[r / 8 % LENGTH(likely)] : (uint32_t)(r * r);
    }
}

// The buffers are exactly as long as the request says, so AddressSanitizer sees any stray read.
static void send_noise(uint64_t *seed) {
    static const struct {
        unsigned number, size;
    } forms[] = {{RM_ALLOC, 48}, {RM_ALLOC, 32}, {RM_HEAP, 184}, {RM_FREE, 16},    {RM_FREE, 8},
                 {RM_DUP, 28},   {RM_DUP, 4},    {RM_HEAP, 16},  {RM_CONTROL, 32}, {RM_CONTROL, 8}};
    static const uint32_t commands[] = {RM_FB_GET_INFO_V2, RM_EXPORT_OBJECT, RM_EXPORT_OBJECTS,
                                        RM_IMPORT_OBJECT, RM_IMPORT_OBJECTS};
    static const uint32_t sizes[] = {0, 4, 20, 24, 100, 652, 2128};
    size_t form = next_random(seed) % LENGTH(forms);
    unsigned number = forms[form].number;
    uint32_t params_size = number == RM_ALLOC ? 80 : sizes[next_random(seed) % LENGTH(sizes)];
    uint32_t *body = calloc(1, forms[form].size);
    void *params = malloc(params_size + !params_size);
    CHECK(body && params);
    fill_with_noise(body, forms[form].size, seed);
    fill_with_noise(params, params_size, seed);
    body[0] = CLIENT;
    if (number == RM_ALLOC && (body[3] <= 1 || body[3] == RM_CLASS_CLIENT))
        body[2] = CLIENT;
    if (forms[form].size >= 32 && number != RM_HEAP)
        memcpy(&body[4], &params, sizeof params);
    if (forms[form].size == 32 && number == RM_CONTROL) {
        body[2] = commands[next_random(seed) % LENGTH(commands)];
        body[6] = params_size;
        if (params_size >= 20) // a descriptor of the test's own must not be taken for an export
            ((int *)params)[0] = ((int *)params)[4] = -1;
    }
    ioctl(control_fd, RM_REQUEST(number, forms[form].size), body);
    free(body);
    free(params);
}

TEST(noise_never_passes_the_limit_or_strands_a_charge) {
    start_driver();
    uint64_t seed = 2;
    for (int i = 0; i < 200000; i++)
        send_noise(&seed);
    CHECK(ledger->gpus[0].peak > 0 && ledger->gpus[0].peak * REGION_PAGE <= 64 * MIB);
    release(CLIENT, CLIENT);
    CHECK_EQUAL(charged(0), 0);
}
