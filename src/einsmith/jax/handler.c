/* Lets XLA run a plan, through its foreign function interface. A call's one attribute is the
 * plan's fingerprint, since an address would be wrong in a program from XLA's disk cache. */
#include <fenv.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include <xla/ffi/api/c_api.h>

#define EXPORT __attribute__((visibility("default")))

typedef struct entry {
    uint64_t fingerprint;
    bool (*run)(const void *plan, const int64_t *addresses);
    const void *plan;
    struct entry *next;
} entry;

enum { BUCKETS = 1024 };

static entry *_Atomic buckets[BUCKETS];

/* The caller holds Python's lock, and keeps the entry for ever. */
EXPORT void add_plan(entry *new) {
    new->next = buckets[new->fingerprint % BUCKETS];
    buckets[new->fingerprint % BUCKETS] = new;
}

static XLA_FFI_Error *failure(const XLA_FFI_CallFrame *frame, const char *message) {
    return frame->api->XLA_FFI_Error_Create(&(XLA_FFI_Error_Create_Args){
        XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, message, XLA_FFI_Error_Code_INTERNAL});
}

EXPORT XLA_FFI_Error *handle(XLA_FFI_CallFrame *frame) {
    if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
        XLA_FFI_Metadata *metadata =
            ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
        metadata->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL,
                                                      XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
        return NULL;
    }
    const uint64_t fingerprint = *(uint64_t *)((XLA_FFI_Scalar *)frame->attrs.attrs[0])->value;
    const entry *found = buckets[fingerprint % BUCKETS];
    while (found && found->fingerprint != fingerprint) found = found->next;
    if (!found) return failure(frame, "einsmith's call was traced in another process");

    int64_t addresses[frame->args.size + 1];
    for (int64_t i = 0; i <= frame->args.size; i++) {
        const XLA_FFI_Buffer *buffer =
            i < frame->args.size ? frame->args.args[i] : frame->rets.rets[0];
        addresses[i] = (int64_t)buffer->data;
    }
    /* XLA flushes subnormal numbers, and any helper that started here would inherit that. */
    fenv_t given;
    fegetenv(&given);
    fesetenv(FE_DFL_ENV);
    const bool is_done = found->run(found->plan, addresses);
    fesetenv(&given);
    return is_done ? NULL : failure(frame, "einsmith's call failed, probably for lack of memory");
}
