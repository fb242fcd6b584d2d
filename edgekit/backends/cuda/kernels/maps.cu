// A dense output back to the frame's size.

enum MapKind { CLASS_MAP, MASK_MAP, VALUE_MAP, IMAGE_MAP };

struct DenseMap {
    const Job* jobs;  // each one's Result is followed by the address of every map's target
    const void* tensor;
    int index, kind, half, logits, rgb, enlargement;
    int channels, columns, rows, cell_stride, channel_stride, input_width, input_height;
    float gain[3], bias[3];
};

// Along one axis: the two cells that a pixel blends, and the second one's share.
struct Between {
    int first, second;
    float share;
};

// The picture is `length` of the input's `side` pixels from `start` on. Cells wholly in the padding are never read.
struct Stretch {
    int first, last;
    float origin, step;

    __device__ Stretch(int start, int length, int cells, int side, int pixels)
        : first(start * cells / side), last(((start + length) * cells + side - 1) / side - 1),
          origin((float)(start * cells) / side - 0.5f), step((float)(length * cells) / side / pixels) {}

    __device__ Between at(int pixel) const {
        float place = fminf(fmaxf(origin + (pixel + 0.5f) * step, (float)first), (float)last);
        return {(int)place, min((int)place + 1, last), place - (int)place};
    }
};

__device__ float map_value(const DenseMap& map, long long plane, int row, int column) {
    long long at = plane + (long long)(row * map.columns + column) * map.cell_stride;
    return map.half ? from_half(((const uint16*)map.tensor)[at]) : ((const float*)map.tensor)[at];
}

__device__ float map_sample(const DenseMap& map, long long plane, Between x, Between y) {
    float upper = map_value(map, plane, y.first, x.first), lower = map_value(map, plane, y.second, x.first);
    upper += (map_value(map, plane, y.first, x.second) - upper) * x.share;
    lower += (map_value(map, plane, y.second, x.second) - lower) * x.share;
    return upper + (lower - upper) * y.share;
}

// A graph's grid is frozen, so the blocks share out the rows of a frame of any size. blockIdx.y is the image.
extern "C" __global__ void resize_map(DenseMap map) {
    const Job job = map.jobs[blockIdx.y];
    int width = (int)job.frame_width * map.enlargement, height = (int)job.frame_height * map.enlargement;
    if ((int)blockIdx.x >= height) return;
    __shared__ void* target;  // its address is in host memory, which is slow to read
    if (threadIdx.x == 0) target = ((void**)(job.result + 1))[map.index];
    __syncthreads();

    Stretch across((int)job.left, (int)(job.frame_width / job.scale_x + 0.5f), map.columns, map.input_width, width);
    Stretch down((int)job.top, (int)(job.frame_height / job.scale_y + 0.5f), map.rows, map.input_height, height);
    long long image = (long long)blockIdx.y * map.channels * map.rows * map.columns, area = (long long)width * height;
    float poison = 0;
    for (int row = blockIdx.x; row < height; row += gridDim.x) {
        Between y = down.at(row);
        for (int column = threadIdx.x; column < width; column += blockDim.x) {
            Between x = across.at(column);
            long long pixel = (long long)row * width + column;
            float best = 0;
            int best_channel = 0;
            for (int channel = 0; channel < map.channels; channel++) {
                float value = map_sample(map, image + (long long)channel * map.channel_stride, x, y);
                poison += value * 0;
                if (map.kind == CLASS_MAP) {
                    if (!channel || value > best) best = value, best_channel = channel;
                } else if (map.kind == IMAGE_MAP) {
                    float gain = channel == 0 ? map.gain[0] : channel == 1 ? map.gain[1] : map.gain[2];
                    float bias = channel == 0 ? map.bias[0] : channel == 1 ? map.bias[1] : map.bias[2];
                    long long at = pixel * map.channels + (map.rgb ? map.channels - 1 - channel : channel);
                    ((uint8*)target)[at] = (uint8)rintf(fminf(fmaxf(value * gain + bias, 0.0f), 255.0f));
                } else {
                    ((float*)target)[channel * area + pixel] = map.logits ? 1 / (1 + expf(-value)) : value;
                }
            }
            if (map.kind != CLASS_MAP) continue;
            if (map.channels <= 256) ((uint8*)target)[pixel] = best_channel;
            else ((uint16*)target)[pixel] = best_channel;
        }
    }
    if (poison != 0) job.result->not_finite = 1;
}
