/* Runs one segment of a table of kernel calls, as a Python builtin.
 *
 * It declares the little that it needs of CPython's stable ABI, and is handed the functions by
 * table.py, so that building it takes neither Python's headers nor its library.
 */
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

typedef struct object object;
typedef struct {
    char *buf;
    object *obj;
    ptrdiff_t len, itemsize;
    int readonly, ndim;
    void *format, *shape, *strides, *suboffsets, *internal;
} buffer;
enum { C_CONTIGUOUS = 0x38, FASTCALL = 0x80, FEW = 16 };

/* In the order of _API in table.py. */
static struct api {
    int (*get_buffer)(object *, buffer *, int);
    void (*release_buffer)(buffer *);
    void *(*as_pointer)(object *);
    object *(*from_long)(long);
    object *(*call)(object *, ...);
    void (*decref)(object *);
    void (*clear_error)(void);
    void (*set_error)(object *);
    object *(*error_occurred)(void);
    object *(*no_memory)(void);
    void *(*release_gil)(void);
    void (*acquire_gil)(void *);
    object *(*new_function)(void *, object *, object *);
    object *guard_miss, *make_contiguous;
} py;

/* A kernel reads its operands from the table, and returns what follows them; 0 on a guard miss. */
typedef void **(*kernel)(void **);

/* Written by table.py. After the header come each array's size in bytes, then the patches. */
typedef struct {
    int64_t start, stop, without_gil, patches, data[];
} segment;

static int open_array(object *array, buffer *view, int64_t size) {
    if (py.get_buffer(array, view, C_CONTIGUOUS) == 0) {
        if (view->len == size && (uintptr_t)view->buf % view->itemsize == 0) return 0;
        py.release_buffer(view);
    }
    py.clear_error();
    object *copy = py.call(py.make_contiguous, array, NULL);
    if (!copy) return -1;
    int failed = py.get_buffer(copy, view, C_CONTIGUOUS);
    py.decref(copy); /* the view keeps it alive */
    if (!failed && view->len != size) {
        py.release_buffer(view);
        py.set_error(py.guard_miss);
        return -1;
    }
    return failed;
}

/* run(segment's address, table's address, *arrays) */
static object *run(object *self, object *const *args, ptrdiff_t count) {
    (void)self;
    const segment *s = py.as_pointer(args[0]);
    void **table = py.as_pointer(args[1]);
    ptrdiff_t arrays = count - 2, opened = 0;
    buffer few[FEW], *views = arrays <= FEW ? few : malloc(arrays * sizeof(buffer));
    if (!views) return py.no_memory();
    while (opened < arrays && open_array(args[2 + opened], &views[opened], s->data[opened]) == 0)
        opened++;
    void **next = NULL;
    if (opened == arrays) {
        /* A patch is (place in the table, array, offset in bytes). */
        for (const int64_t *p = s->data + arrays, *end = p + 3 * s->patches; p < end; p += 3)
            table[p[0]] = views[p[1]].buf + p[2];
        void *thread = s->without_gil ? py.release_gil() : NULL;
        for (next = table + s->start; next && next < table + s->stop;)
            next = ((kernel)next[0])(next + 1);
        if (s->without_gil) py.acquire_gil(thread);
        if (py.error_occurred()) next = NULL; /* code that a kernel called has set it */
        else if (!next) py.set_error(py.guard_miss);
    }
    while (opened) py.release_buffer(&views[--opened]);
    if (views != few) free(views);
    return next ? py.from_long(0) : NULL;
}

object *gradrules_runner(const struct api *api) {
    static struct {
        const char *name;
        object *(*function)(object *, object *const *, ptrdiff_t);
        int flags;
        const char *doc;
    } method = {"run_kernels", run, FASTCALL, NULL};
    py = *api;
    return py.new_function(&method, NULL, NULL);
}
