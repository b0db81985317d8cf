/* The last pass of a chain, for x86-64 with AVX2 and FMA. native.py says when it is used.
 *
 * Every function takes NumPy arrays, checks their shapes, and works without the GIL.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <immintrin.h>
#include <math.h>
#include <stdint.h>

/* Only these functions may hold AVX2 code: the module must load on any CPU, to say that it cannot serve. */
#define SIMD __attribute__((target("avx2,fma,f16c"))) static
#define INLINE __attribute__((always_inline)) inline SIMD

typedef Py_ssize_t isize;
enum { FLOAT32, FLOAT16, BFLOAT16 };

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LOAD16(at) _mm_loadu_si128((const __m128i *)(at))
#define LOAD32(at) _mm256_loadu_si256((const __m256i *)(at))

/* Eight values, at element `at`. A streaming store skips the cache, and needs an aligned address. */
INLINE void put(char *out, isize at, __m256 values, int type, int streams) {
    if (type == FLOAT32) {
        if (streams) _mm256_stream_ps((float *)out + at, values);
        else _mm256_storeu_ps((float *)out + at, values);
        return;
    }
    __m128i halves;
    if (type == FLOAT16) {
        halves = _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
    } else { /* the upper half of a float, rounded to even */
        __m256i bits = _mm256_castps_si256(values);
        __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
        bits = _mm256_srli_epi32(_mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF))), 16);
        halves = _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
    }
    if (streams) _mm_stream_si128((__m128i *)(out + 2 * at), halves);
    else _mm_storeu_si128((__m128i *)(out + 2 * at), halves);
}

/* ---- x * scale + shift ---- */

typedef struct {
    const uint8_t *in;
    char *out;
    const float *scale, *shift;
    isize count, pixels, channels;
    int planar;
} Tone;

/* One channel of at least eight pixels. The last eight overlap those before them. */
INLINE void tone_plane(const uint8_t *in, char *out, const Tone *t, isize channel, int type, int streams) {
    const isize channels = t->channels, last = t->pixels - 8, second = 8 * channels - 16;
    const __m256 scale = _mm256_set1_ps(t->scale[channel]), shift = _mm256_set1_ps(t->shift[channel]);
    int32_t places[8]; /* a byte with its top bit set selects zero */
    for (int i = 0; i < 8; i++) places[i] = (int32_t)(0x80808000u | (i * channels + channel - (i < 4 ? 0 : second)));
    const __m256i pick = LOAD32(places);
    for (isize next = 0; next < last + 8; next += 8) {
        const isize at = MIN(next, last);
        __m256i bytes = _mm256_set_m128i(LOAD16(in + at * channels + second), LOAD16(in + at * channels));
        __m256 values = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, pick));
        put(out, at, _mm256_fmadd_ps(values, scale, shift), type, streams);
    }
}

/* All channels of at least eight pixels, where they are. */
INLINE void tone_pixels(const uint8_t *in, char *out, const Tone *t, int type, int streams) {
    const isize channels = t->channels, last = t->pixels - 8;
    float scale[32], shift[32];
    for (int i = 0; i < 32; i++) scale[i] = t->scale[i % channels], shift[i] = t->shift[i % channels];
    for (isize next = 0; next < last + 8; next += 8)
        for (isize i = 0, at = MIN(next, last) * channels; i < 8 * channels; i += 8) {
            __m256i wide = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(in + at + i)));
            __m256 values = _mm256_cvtepi32_ps(wide);
            values = _mm256_fmadd_ps(values, _mm256_loadu_ps(scale + i), _mm256_loadu_ps(shift + i));
            put(out, at + i, values, type, streams);
        }
}

INLINE void tone_as(const Tone *t, int type, int streams) {
    const isize plane = t->pixels * (type == FLOAT32 ? 4 : 2);
    for (isize row = 0; row < t->count; row++) {
        const uint8_t *in = t->in + row * t->pixels * t->channels;
        char *out = t->out + row * plane * t->channels;
        if (!t->planar || t->channels == 1) tone_pixels(in, out, t, type, streams);
        else for (isize c = 0; c < t->channels; c++) tone_plane(in, out + c * plane, t, c, type, streams);
    }
}

SIMD void run_tone(const Tone *t, int type, int streams) {
    /* A copy of the loops for each case, with no test left inside them. */
    if (type == FLOAT32) streams ? tone_as(t, FLOAT32, 1) : tone_as(t, FLOAT32, 0);
    else if (type == FLOAT16) streams ? tone_as(t, FLOAT16, 1) : tone_as(t, FLOAT16, 0);
    else streams ? tone_as(t, BFLOAT16, 1) : tone_as(t, BFLOAT16, 0);
    _mm_sfence();
}

/* ---- bilinear resizing, with OpenCV's sample positions ---- */

typedef struct { isize first, second; float weight; /* of the second */ } Tap;

static Tap tap(isize at, isize old, isize new_, int across) {
    float place = (float)((at + 0.5) * (1 / ((double)new_ / old)) - 0.5);
    isize first = (isize)floorf(place);
    int outside = first < 0 || first >= old - 1;
    Tap found = {MIN(MAX(first, 0), old - 1), MIN(first + 1, old - 1), across && outside ? 0 : place - first};
    return found;
}

/* Eight neighbouring floats of a line, and where they come from. */
typedef struct { int32_t first[8], second[8]; float weight[8]; isize at, from; } FloatTaps;

typedef struct {
    const float *in;
    float *out, *lines;
    const FloatTaps *across;
    const Tap *down;
    isize planes, height, width, new_height, new_width;
} Enlarge;

INLINE void enlarge_as(const Enlarge *e, int streams) {
    const isize width = e->new_width, last = width - 8, groups = (width + 7) / 8;
    for (isize plane = 0; plane < e->planes; plane++) {
        isize widened = 0; /* two lines are kept, each at its number modulo 2 */
        for (isize y = 0; y < e->new_height; y++) {
            const Tap down = e->down[y];
            for (; widened <= down.second; widened++) {
                const float *in = e->in + (plane * e->height + widened) * e->width;
                for (const FloatTaps *t = e->across; t < e->across + groups; t++) {
                    __m256 near = _mm256_loadu_ps(in + t->from);
                    __m256 a = _mm256_permutevar8x32_ps(near, LOAD32(t->first));
                    __m256 b = _mm256_permutevar8x32_ps(near, LOAD32(t->second));
                    __m256 mixed = _mm256_fmadd_ps(_mm256_sub_ps(b, a), _mm256_loadu_ps(t->weight), a);
                    _mm256_storeu_ps(e->lines + widened % 2 * width + t->at, mixed);
                }
            }
            const float *upper = e->lines + down.first % 2 * width, *lower = e->lines + down.second % 2 * width;
            const __m256 weight = _mm256_set1_ps(down.weight);
            char *out = (char *)(e->out + (plane * e->new_height + y) * width);
            for (isize next = 0; next < width; next += 8) {
                const isize at = streams ? next : MIN(next, last);
                __m256 a = _mm256_loadu_ps(upper + at), b = _mm256_loadu_ps(lower + at);
                put(out, at, _mm256_fmadd_ps(_mm256_sub_ps(b, a), weight, a), FLOAT32, streams);
            }
        }
    }
}

SIMD void run_enlarge(const Enlarge *e, int streams) {
    streams ? enlarge_as(e, 1) : enlarge_as(e, 0);
    _mm_sfence();
}

/* Eight bytes of a line, in two halves that each come from 16 neighbouring bytes. Weights are 2048ths. */
typedef struct { uint8_t pick[32]; int16_t weight[16]; isize from[2]; } ByteTaps;

typedef struct {
    const uint8_t *in;
    uint8_t *out;
    int16_t *lines;
    const ByteTaps *across;
    const Tap *down;
    isize count, row_stride, line_stride, new_height, line, padded_line;
} Resize;

static int16_t fixed(float weight) { return (int16_t)lrintf(weight * 2048); }

INLINE __m256i widen_eight(const uint8_t *in, const ByteTaps *t) {
    __m256i near = _mm256_set_m128i(LOAD16(in + t->from[1]), LOAD16(in + t->from[0]));
    return _mm256_srai_epi32(_mm256_madd_epi16(_mm256_shuffle_epi8(near, LOAD32(t->pick)), LOAD32(t->weight)), 4);
}

INLINE __m256i mix_sixteen(const int16_t *upper, const int16_t *lower, __m256i first, __m256i second) {
    __m256i sum = _mm256_add_epi16(_mm256_mulhi_epi16(LOAD32(upper), first), _mm256_mulhi_epi16(LOAD32(lower), second));
    return _mm256_srai_epi16(_mm256_add_epi16(sum, _mm256_set1_epi16(2)), 2);
}

/* It rounds at the same places as OpenCV, so the bytes are equal. */
SIMD void run_resize(const Resize *r, int streams) {
    const isize line = r->line, padded = r->padded_line;
    for (isize row = 0; row < r->count; row++) {
        isize widened = 0;
        for (isize y = 0; y < r->new_height; y++) {
            const Tap down = r->down[y];
            for (widened = MAX(widened, down.first); widened <= down.second; widened++) {
                const uint8_t *in = r->in + row * r->row_stride + widened * r->line_stride;
                int16_t *wide = r->lines + widened % 2 * padded;
                for (isize at = 0; at < padded; at += 16) {
                    const ByteTaps *t = r->across + at / 8;
                    __m256i packed = _mm256_packs_epi32(widen_eight(in, t), widen_eight(in, t + 1));
                    _mm256_storeu_si256((__m256i *)(wide + at), _mm256_permute4x64_epi64(packed, 0xD8));
                }
            }
            const int16_t *upper = r->lines + down.first % 2 * padded, *lower = r->lines + down.second % 2 * padded;
            const __m256i first = _mm256_set1_epi16(fixed(1 - down.weight)), second = _mm256_set1_epi16(fixed(down.weight));
            uint8_t *out = r->out + (row * r->new_height + y) * line;
            for (isize next = 0; next < line; next += 32) {
                const isize at = MIN(next, line - 32);
                __m256i low = mix_sixteen(upper + at, lower + at, first, second);
                __m256i high = mix_sixteen(upper + at + 16, lower + at + 16, first, second);
                __m256i bytes = _mm256_permute4x64_epi64(_mm256_packus_epi16(low, high), 0xD8);
                if (streams) _mm256_stream_si256((__m256i *)(out + at), bytes);
                else _mm256_storeu_si256((__m256i *)(out + at), bytes);
            }
        }
    }
    _mm_sfence();
}

/* False if four neighbours of the result lie too far apart in the image. */
static int fill_byte_taps(ByteTaps *taps, isize padded, isize width, isize new_width, isize channels) {
    isize x = 0, channel = 0;
    Tap t = tap(0, width, new_width, 1);
    for (isize at = 0; at < padded; at++) {
        ByteTaps *group = taps + at / 8;
        isize *from = group->from + at / 4 % 2;
        if (at % 4 == 0) *from = MIN(t.first * channels, width * channels - 16);
        if (t.second * channels + channel - *from > 15) return 0;
        uint8_t *pick = group->pick + at % 8 * 4;
        pick[0] = (uint8_t)(t.first * channels + channel - *from);
        pick[2] = (uint8_t)(t.second * channels + channel - *from);
        pick[1] = pick[3] = 0x80;
        group->weight[at % 8 * 2] = fixed(1 - t.weight);
        group->weight[at % 8 * 2 + 1] = fixed(t.weight);
        if (++channel == channels) channel = 0, x++, t = tap(MIN(x, new_width - 1), width, new_width, 1);
    }
    return 1;
}

/* ---- cropping and mirroring ---- */

typedef struct {
    const uint8_t *in, *fill;
    uint8_t *out;
    const int64_t *windows;
    isize count, height, width, channels, new_height, new_width;
} Crop;

SIMD void mirror(const uint8_t *in, uint8_t *out, isize pixels, isize channels) {
    const isize bytes = pixels * channels, step = 16 / channels * channels;
    uint8_t places[16] = {0};
    for (isize at = 0, from = 16 - channels; at < step; from -= channels)
        for (isize c = 0; c < channels; c++) places[at++] = (uint8_t)(from + c);
    const __m128i pick = LOAD16(places);
    isize at = 0;
    for (; at + 16 <= bytes; at += step)
        _mm_storeu_si128((__m128i *)(out + at), _mm_shuffle_epi8(LOAD16(in + bytes - 16 - at), pick));
    for (; at < bytes; at += channels)
        for (isize c = 0; c < channels; c++) out[at + c] = in[bytes - channels - at + c];
}

/* `spare` has room for one result. Mirroring all of it at once also turns it over, so it is cut upside down. */
SIMD void run_crop(const Crop *c, uint8_t *spare) {
    const isize channels = c->channels, line = c->new_width * channels, size = c->new_height * line;
    for (isize row = 0; row < c->count; row++) {
        const int64_t top = c->windows[3 * row], left = c->windows[3 * row + 1], flips = c->windows[3 * row + 2];
        const isize begin = MAX(left, 0), end = MIN(left + c->new_width, c->width);
        uint8_t *out = c->out + row * size, *cut = flips ? spare : out;
        memcpy(cut, c->fill, size);
        for (isize y = MAX(top, 0); y < MIN(top + c->new_height, c->height) && begin < end; y++) {
            const isize to = flips ? c->new_height - 1 - (y - top) : y - top;
            const uint8_t *in = c->in + ((row * c->height + y) * c->width + begin) * channels;
            memcpy(cut + to * line + (begin - left) * channels, in, (end - begin) * channels);
        }
        if (flips) mirror(cut, out, c->new_height * c->new_width, channels);
    }
}

/* ---- the module ---- */

typedef struct { Py_buffer views[4]; int count; } Arrays;

static Py_buffer *take(Arrays *arrays, PyObject *array, int ndim, isize itemsize, int flags) {
    Py_buffer *view = arrays->views + arrays->count;
    if (PyErr_Occurred() || PyObject_GetBuffer(array, view, flags) < 0) return NULL;
    arrays->count++;
    if (view->ndim == ndim && view->itemsize == itemsize) return view;
    PyErr_SetString(PyExc_ValueError, "an array has the wrong axes or dtype");
    return NULL;
}

#define INPUT PyBUF_C_CONTIGUOUS
#define OUTPUT (PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE)

/* Each function gives False, having written nothing, for shapes that it does not serve. */
static PyObject *finish(Arrays *arrays, void *memory, int served) {
    PyMem_RawFree(memory);
    while (arrays->count) PyBuffer_Release(arrays->views + --arrays->count);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(served);
}

static void *reserve(isize bytes) {
    void *memory = PyMem_RawMalloc(bytes);
    if (!memory) PyErr_NoMemory();
    return memory;
}

static int aligned(const void *out, isize run_bytes) { return ((uintptr_t)out | run_bytes) % 32 == 0; }

static PyObject *tone(PyObject *self, PyObject *args) {
    PyObject *images, *result, *factors;
    int type, planar, streams;
    if (!PyArg_ParseTuple(args, "OOOipp", &images, &result, &factors, &type, &planar, &streams)) return NULL;
    Arrays arrays = {.count = 0};
    Py_buffer *in = take(&arrays, images, 3, 1, INPUT), *line = take(&arrays, factors, 2, 4, INPUT);
    Py_buffer *out = take(&arrays, result, 1, type == FLOAT32 ? 4 : 2, OUTPUT);
    if (!out || in->shape[1] < 8 || in->shape[2] < 1 || in->shape[2] > 4 || out->shape[0] != in->len ||
        line->len != 8 * in->shape[2])
        return finish(&arrays, NULL, 0);
    Tone t = {in->buf, out->buf, line->buf, (float *)line->buf + in->shape[2],
              in->shape[0], in->shape[1], in->shape[2], planar};
    Py_BEGIN_ALLOW_THREADS
    run_tone(&t, type, streams && aligned(t.out, t.pixels * out->itemsize));
    Py_END_ALLOW_THREADS
    return finish(&arrays, NULL, 1);
}

static PyObject *enlarge(PyObject *self, PyObject *args) {
    PyObject *planes, *result;
    int streams;
    if (!PyArg_ParseTuple(args, "OOp", &planes, &result, &streams)) return NULL;
    Arrays arrays = {.count = 0};
    Py_buffer *in = take(&arrays, planes, 3, 4, INPUT), *out = take(&arrays, result, 3, 4, OUTPUT);
    if (!out || in->shape[0] != out->shape[0] || in->shape[1] < 1 || in->shape[2] < 8 ||
        out->shape[1] < in->shape[1] || out->shape[2] < 2 * in->shape[2])
        return finish(&arrays, NULL, 0);
    const isize height = out->shape[1], width = out->shape[2], groups = (width + 7) / 8;
    FloatTaps *across = reserve(groups * sizeof(FloatTaps) + height * sizeof(Tap) + 2 * width * sizeof(float) + 32);
    if (!across) return finish(&arrays, NULL, 0);
    Tap *down = (Tap *)(across + groups);
    float *lines = (float *)(((uintptr_t)(down + height) + 31) / 32 * 32);
    Enlarge e = {in->buf, out->buf, lines, across, down, in->shape[0], in->shape[1], in->shape[2], height, width};
    Py_BEGIN_ALLOW_THREADS
    for (isize y = 0; y < height; y++) down[y] = tap(y, e.height, height, 0);
    for (FloatTaps *t = across; t < across + groups; t++) {
        t->at = MIN(8 * (t - across), width - 8);
        t->from = MIN(tap(t->at, e.width, width, 1).first, e.width - 8);
        for (int i = 0; i < 8; i++) {
            Tap one = tap(t->at + i, e.width, width, 1);
            t->first[i] = (int32_t)(one.first - t->from), t->second[i] = (int32_t)(one.second - t->from);
            t->weight[i] = one.weight;
        }
    }
    run_enlarge(&e, streams && aligned(e.out, 4 * width));
    Py_END_ALLOW_THREADS
    return finish(&arrays, across, 1);
}

static PyObject *resize(PyObject *self, PyObject *args) {
    PyObject *images, *result;
    int streams, served;
    if (!PyArg_ParseTuple(args, "OOp", &images, &result, &streams)) return NULL;
    Arrays arrays = {.count = 0};
    Py_buffer *in = take(&arrays, images, 4, 1, PyBUF_STRIDES), *out = take(&arrays, result, 4, 1, OUTPUT);
    if (!out) return finish(&arrays, NULL, 0);
    const isize channels = in->shape[3], height = out->shape[1], line = out->shape[2] * channels;
    /* OpenCV rounds in another way when it halves an image of two channels. */
    if (in->shape[0] != out->shape[0] || out->shape[3] != channels || channels == 2 || in->shape[1] < 1 || line < 32 ||
        in->shape[2] * channels < 16 || in->strides[2] != channels || (channels > 1 && in->strides[3] != 1))
        return finish(&arrays, NULL, 0);
    const isize padded = (line + 15) / 16 * 16;
    ByteTaps *across = reserve(padded / 8 * sizeof(ByteTaps) + height * sizeof(Tap) + 4 * padded + 32);
    if (!across) return finish(&arrays, NULL, 0);
    Tap *down = (Tap *)(across + padded / 8);
    int16_t *lines = (int16_t *)(((uintptr_t)(down + height) + 31) / 32 * 32);
    Resize r = {in->buf, out->buf, lines, across, down, in->shape[0], in->strides[0], in->strides[1],
                height, line, padded};
    Py_BEGIN_ALLOW_THREADS
    for (isize y = 0; y < height; y++) down[y] = tap(y, in->shape[1], height, 0);
    served = fill_byte_taps(across, padded, in->shape[2], out->shape[2], channels);
    if (served) run_resize(&r, streams && aligned(r.out, line));
    Py_END_ALLOW_THREADS
    return finish(&arrays, across, served);
}

static PyObject *crop(PyObject *self, PyObject *args) {
    PyObject *images, *result, *corners, *blank;
    if (!PyArg_ParseTuple(args, "OOOO", &images, &result, &corners, &blank)) return NULL;
    Arrays arrays = {.count = 0};
    Py_buffer *in = take(&arrays, images, 4, 1, INPUT), *windows = take(&arrays, corners, 2, 8, INPUT);
    Py_buffer *fill = take(&arrays, blank, 3, 1, INPUT), *out = take(&arrays, result, 4, 1, OUTPUT);
    if (!out || in->shape[0] != out->shape[0] || in->shape[3] != out->shape[3] || in->shape[3] < 1 ||
        in->shape[3] > 16 || windows->len != 24 * in->shape[0] || fill->len * in->shape[0] != out->len)
        return finish(&arrays, NULL, 0);
    Crop c = {in->buf, fill->buf, out->buf, windows->buf, in->shape[0], in->shape[1], in->shape[2],
              in->shape[3], out->shape[1], out->shape[2]};
    uint8_t *spare = reserve(fill->len);
    if (!spare) return finish(&arrays, NULL, 0);
    Py_BEGIN_ALLOW_THREADS
    run_crop(&c, spare);
    Py_END_ALLOW_THREADS
    return finish(&arrays, spare, 1);
}

static PyObject *suits_cpu(PyObject *self, PyObject *unused) {
    return PyBool_FromLong(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"));
}

static PyMethodDef functions[] = {
    {"tone", tone, METH_VARARGS, "(n, pixels, C) bytes, flat result, (2, C) factors, type, planar, streams"},
    {"enlarge", enlarge, METH_VARARGS, "(n, H, W) floats, result, streams"},
    {"resize", resize, METH_VARARGS, "(n, H, W, C) bytes, result, streams"},
    {"crop", crop, METH_VARARGS, "(n, H, W, C) bytes, result, (n, 3) tops, lefts and flips, a blank result"},
    {"suits_cpu", suits_cpu, METH_NOARGS, NULL},
    {NULL},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, functions};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&module); }
