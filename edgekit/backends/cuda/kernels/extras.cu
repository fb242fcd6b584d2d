// Masks, keypoints and oriented boxes. Only the survivors' channels and mask logits go to the host.

struct ExtraLevel {
    Span extra;
    int cells_before, cells, columns;
    float stride_x, stride_y;
};

struct Extras {
    const ExtraLevel* levels;
    Span prototypes;  // no data: no masks
    int channels, columns, rows, sigmoid, survivors_offset;  // columns and rows: the prototypes'
    float gain, offset, cell_offset, to_column, to_row;

    __device__ const ExtraLevel& level_of(int place) const {
        const ExtraLevel* level = levels;
        while (place >= level->cells_before + level->cells) level++;
        return *level;
    }

    __device__ Channels channels_of(int image, int place) const {
        const ExtraLevel& level = level_of(place);
        return Channels(level.extra, image, place - level.cells_before);
    }
};

// An oriented box: one corner, the lengths of the two sides that leave it, and the first side's direction.
struct Turned {
    float x, y, width, height, angle;
};

// The host works out an oriented box's bounds, with its corners.
__device__ float4 upright(Turned) { return make_float4(0, 0, 0, 0); }

constexpr float LEAST_OVERLAP = 1e-5f;  // what rounding leaves of boxes that are apart

__device__ float clamp_to(float value, float low, float high) { return fminf(fmaxf(value, low), high); }

// The integral of clamp(x) d clamp(y) along an edge, with both clamped to the unit square.
__device__ float along_edge(float2 from, float2 to) {
    float start = clamp_to(from.y, 0, 1), end = clamp_to(to.y, 0, 1);
    if (start == end) return 0;
    auto x_at = [&](float y) { return from.x + (to.x - from.x) * ((y - from.y) / (to.y - from.y)); };
    float first = x_at(start), last = x_at(end), low = fminf(first, last), high = fmaxf(first, last);
    float inner_low = clamp_to(low, 0, 1), inner_high = clamp_to(high, 0, 1);
    float integral = (inner_high - inner_low) * (inner_high + inner_low) / 2 + fmaxf(high - fmaxf(low, 1), 0);
    return (end - start) * (high > low ? integral / (high - low) : inner_low);
}

// Where b is the unit square, clamping folds a's outline onto the outline of what they share.
__device__ bool overlap(Turned a, Turned b, float iou) {
    float x = a.x - b.x, y = a.y - b.y, area = fabsf(b.width * b.height);
    float reach = fabsf(a.width) + fabsf(a.height) + fabsf(b.width) + fabsf(b.height);
    if (x * x + y * y > reach * reach || area == 0) return false;
    float cos_b = cosf(b.angle), sin_b = sinf(b.angle), cos_a = cosf(a.angle - b.angle), sin_a = sinf(a.angle - b.angle);
    auto corner = [&](float across, float down) {
        return make_float2((x * cos_b + y * sin_b + across * cos_a - down * sin_a) / b.width,
                           (y * cos_b - x * sin_b + across * sin_a + down * cos_a) / b.height);
    };
    float2 p = corner(0, 0), q = corner(a.width, 0), r = corner(a.width, a.height), s = corner(0, a.height);
    float shared = fabsf(along_edge(p, q) + along_edge(q, r) + along_edge(r, s) + along_edge(s, p)) * area;
    return shared > fmaxf(iou, LEAST_OVERLAP) * (fabsf(a.width * a.height) + area - shared);
}

// In these two, blockIdx.x is the image.
extern "C" __global__ void __launch_bounds__(CHUNK) suppress_upright(Suppression nms, Extras) {
    suppress_shapes<float4, true>(nms, [](float4 box, int) { return box; });
}

extern "C" __global__ void __launch_bounds__(CHUNK) suppress_turned(Suppression nms, Extras extras) {
    suppress_shapes<Turned, true>(nms, [&](float4 box, int place) {
        const ExtraLevel& level = extras.level_of(place);
        int cell = place - level.cells_before;
        float raw = Channels(level.extra, blockIdx.x, cell).at(0);
        if (!isfinite(raw)) atomicOr(&nms.jobs[blockIdx.x].not_finite, 1);
        float angle = extras.gain * (extras.sigmoid ? sigmoid(raw) : raw) + extras.offset;
        float pivot_x = (cell % level.columns + extras.cell_offset) * level.stride_x, x = box.x - pivot_x;
        float pivot_y = (cell / level.columns + extras.cell_offset) * level.stride_y, y = box.y - pivot_y;
        float cosine = cosf(angle), sine = sinf(angle);
        return Turned{x * cosine - y * sine + pivot_x, x * sine + y * cosine + pivot_y, box.z - box.x, box.w - box.y, angle};
    });
}

struct Window {
    int left, top, right, bottom;
    __device__ int area() const { return (right - left) * (bottom - top); }
};

// In host memory, `room` of them. Then come each one's channels, and then the mask logits.
struct Survivor {
    float box[4];
    Window window;
    int place;
};

__device__ Window window_under(float4 box, const Extras& extras) {
    auto under = [](float at, float scale) { return floorf(at * scale - 0.5f); };
    int left = clamp_to(under(box.x, extras.to_column), 0, extras.columns - 1);
    int top = clamp_to(under(box.y, extras.to_row), 0, extras.rows - 1);
    return {left, top, (int)clamp_to(under(box.z, extras.to_column) + 2, left + 1, extras.columns),
            (int)clamp_to(under(box.w, extras.to_row) + 2, top + 1, extras.rows)};
}

// All blocks share an image's work; blockIdx.y is the image.
extern "C" __global__ void gather_extras(Suppression nms, Extras extras) {
    const int image = blockIdx.y, thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
    const Job& job = nms.jobs[image];
    const int count = job.kept;
    const int* places = nms.kept_places + (long long)image * nms.room;
    const float4* boxes = nms.boxes + (long long)image * nms.cells;
    Survivor* survivors = (Survivor*)((uint8*)job.result + extras.survivors_offset);
    float* channels = (float*)(survivors + nms.room);
    float* logits = channels + (long long)nms.room * extras.channels;
    const bool has_masks = extras.prototypes.data;

    for (int row = thread; row < count; row += threads) {
        float4 box = boxes[places[row]];
        survivors[row] = {{box.x, box.y, box.z, box.w}, has_masks ? window_under(box, extras) : Window{}, places[row]};
    }
    for (int index = thread; index < count * extras.channels; index += threads)
        channels[index] = extras.channels_of(image, places[index / extras.channels]).at(index % extras.channels);
    if (!has_masks) return;

    // Where the windows are larger than the prototypes, those go to the host instead. So no scene meets a limit.
    const int pixels = extras.columns * extras.rows, capacity = pixels * extras.channels;
    int total = 0;
    for (int row = 0; row < count && total <= capacity; row++) total += window_under(boxes[places[row]], extras).area();
    if (total > capacity) {
        for (int index = thread; index < capacity; index += threads)
            logits[index] = Channels(extras.prototypes, image, index % pixels).at(index / pixels);
        return;
    }
    for (int row = 0, start = 0, index = thread; row < count && index < total; row++) {
        const Window window = window_under(boxes[places[row]], extras);
        for (int width = window.right - window.left; index < start + window.area(); index += threads) {
            int pixel = (window.top + (index - start) / width) * extras.columns + window.left + (index - start) % width;
            const Channels weights = extras.channels_of(image, places[row]);
            float sum = 0;
            Channels(extras.prototypes, image, pixel).each(0, extras.channels, [&](int channel, float value) {
                sum += weights.at(channel) * value;
            });
            logits[index] = sum;
        }
        start += window.area();
    }
}
