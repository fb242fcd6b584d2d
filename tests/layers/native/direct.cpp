// Runs the layers that are linked with it, as the adapter would.
#include <algorithm>
#include <memory>

#include "driver.h"
#include "edgekit/layer.h"

using namespace edgekit;

struct Direct : Job {
    Layer layer;
    Attributes attributes;
    std::any state;
    Call call = {attributes, state};

    void enqueue(void** inputs, void* output, void* workspace, void*) override {
        for (Tensor& input : call.inputs) input.data = *inputs++;
        call.output.data = output, call.workspace = workspace;
        layer.enqueue(call);
    }
};

template <class Items> Items items_of(const Field& field) {
    auto* first = static_cast<const typename Items::value_type*>(field.data);
    return Items(first, first + field.length);
}

// For the stand-in TensorRT's registry. The name past the last one is null.
extern "C" const char* plugin_name(int index) { return size_t(index) < layers().size() ? layers()[index].name : nullptr; }
extern "C" const char* plugin_namespace() { return EDGEKIT_NAMESPACE; }

Job* make_job(Request& request) {
    constexpr int FLOAT32_FIELD = 1, INT32_FIELD = 5;
    auto job = std::make_unique<Direct>();
    job->layer = *std::find_if(layers().begin(), layers().end(), [&](auto& one) { return std::string(one.name) == request.name; });
    for (int i = 0; i < request.field_count; i++) {
        const Field& field = request.fields[i];
        auto& value = job->attributes.values[field.name];
        if (field.type == INT32_FIELD) value = items_of<std::vector<int32_t>>(field);
        else if (field.type == FLOAT32_FIELD) value = items_of<std::vector<float>>(field);
        else value = std::string(static_cast<const char*>(field.data));
    }
    Call& call = job->call;
    call.half = request.output.half = request.inputs[0].half;
    for (int i = 0; i < request.input_count; i++)
        call.inputs.push_back({Shape(request.inputs[i].shape, request.inputs[i].shape + request.inputs[i].rank)});
    for (const Axis& axis : job->layer.output(job->attributes)) {
        call.output.shape.push_back(call.inputs[axis.input][axis.axis] * axis.times / axis.over + axis.plus);
        request.output.shape[request.output.rank++] = call.output.shape.back();
    }
    if (job->layer.prepare) job->layer.prepare(call);
    request.workspace = job->layer.workspace ? job->layer.workspace(call) : 0;
    return job.release();
}
