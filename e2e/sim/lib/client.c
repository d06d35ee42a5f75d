// A client of the driver, making its requests in the forms that the real libraries use.
#include "sim.h"
#include <stdio.h>
#include <unistd.h>

static uint32_t call(const struct client *client, unsigned number, void *body, size_t size,
                     const uint32_t *status) {
    return ioctl(client->fd, RM_REQUEST(number, size), body) == 0 ? *status : RM_CALL_FAILED;
}

bool client_open(struct client *client) {
    *client = (struct client){.fd = kernel_open(), .last_handle = 0x5c000000};
    struct rm_alloc root = {.class = RM_CLASS_CLIENT};
    if (client->fd < 0)
        return false;
    bool made = call(client, RM_ALLOC, &root, sizeof root, &root.full.status) == RM_OK;
    client->handle = root.handle;
    if (made && client_control(client, client->handle, SIM_INVENTORY, &client->machine,
                               sizeof client->machine) == RM_OK)
        return true;
    close(client->fd);
    return false;
}

void client_close(struct client *client) {
    client_free(client, client->handle);
    close(client->fd);
}

uint32_t client_attach(struct client *client, unsigned gpu) {
    uint32_t status = RM_OK;
    uint32_t params[14] = {gpu};
    if (!client->gpus[gpu].device)
        status = client_alloc(client, client->handle, RM_CLASS_DEVICE, params,
                              &client->gpus[gpu].device);
    if (status == RM_OK && !client->gpus[gpu].subdevice)
        status = client_alloc(client, client->gpus[gpu].device, RM_CLASS_SUBDEVICE, NULL,
                              &client->gpus[gpu].subdevice);
    return status;
}

uint32_t client_alloc(struct client *client, uint32_t parent, uint32_t class, void *params,
                      uint32_t *handle) {
    struct rm_alloc request = {.client = client->handle,
                               .parent = parent,
                               .handle = ++client->last_handle,
                               .class = class,
                               .params = params};
    uint32_t status = call(client, RM_ALLOC, &request, sizeof request, &request.full.status);
    *handle = status == RM_OK ? request.handle : 0;
    return status;
}

uint32_t client_free(struct client *client, uint32_t handle) {
    struct rm_free request = {.client = client->handle, .object = handle};
    return call(client, RM_FREE, &request, sizeof request, &request.status);
}

uint32_t client_control(struct client *client, uint32_t object, uint32_t command, void *params,
                        uint32_t size) {
    struct rm_control request = {.client = client->handle,
                                 .object = object,
                                 .command = command,
                                 .params = params,
                                 .size = size};
    return call(client, RM_CONTROL, &request, sizeof request, &request.status);
}

uint32_t client_sizes(struct client *client, unsigned gpu, struct sizes *sizes) {
    struct {
        uint32_t count;
        struct rm_fb_entry entries[128];
    } info = {
        3,
        {{.index = RM_FB_TOTAL_RAM_SIZE}, {.index = RM_FB_HEAP_SIZE}, {.index = RM_FB_HEAP_FREE}}};
    uint32_t status =
        client_control(client, client->gpus[gpu].subdevice, RM_FB_GET_INFO_V2, &info, sizeof info);
    *sizes =
        (struct sizes){(uint64_t)info.entries[0].kib << 10, (uint64_t)info.entries[1].kib << 10,
                       (uint64_t)info.entries[2].kib << 10};
    return status;
}

void format_uuid(const uint8_t *uuid, char text[41]) {
    text += sprintf(text, "GPU");
    for (int i = 0; i < 16; i++)
        text += sprintf(text, "%s%02x", i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-" : "",
                        uuid[i]);
}
