#include "api/streams.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <chrono>

#include "machine/dependent_launch.h"

namespace gpusim {

std::vector<Graph*> captures;

Graph* capture_of(CUstream stream) {
  for (Graph* graph : captures) {
    if (std::ranges::count(graph->streams, stream)) return graph;
  }
  return nullptr;
}

int synchronise(CUstream stream) {
  if (captures.empty() || (stream && !capture_of(stream))) return sticky_error;
  for (Graph* graph : captures) graph->is_invalidated = true;
  return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                "the host waits for the device, or uses the default stream, during a capture");
}

int submit_kernel(CUstream stream, Work work) {
  if (Graph* graph = capture_of(stream)) {
    graph->nodes.push_back(std::move(work));
    return 0;
  }
  if (const int error = synchronise(stream)) return last_error = error;
  try {
    work();
    return 0;
  } catch (const std::exception& fault) {
    return sticky_error = refuse(CUDA_ERROR_LAUNCH_FAILED, fault.what());
  }
}

int submit(CUstream stream, Work work) {
  return submit_kernel(stream, [work = std::move(work)] {
    forget_unfinished_kernels();
    work();
  });
}

namespace {

// Its time is the host's, and says nothing of a card. Autotuners need some answer.
struct Event {
  std::chrono::steady_clock::time_point time;
  Graph* capture = nullptr;
};

Event& event_of(cudaEvent_t event) { return *reinterpret_cast<Event*>(event); }
Status wait_for(CUstream stream) {
  const int error = synchronise(stream);
  if (!error) forget_unfinished_kernels();
  return {error};
}

Graph* graph_of(void* handle) { return static_cast<Graph*>(handle); }

}  // namespace

extern "C" {

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return answer(stream, new u64); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreate(stream);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return cudaStreamCreate(stream);
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for(stream); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return Status{synchronise(stream)}; }
cudaError_t cudaDeviceSynchronize() { return wait_for(nullptr); }

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return Status{submit(stream, [=] { function(data); })};
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return answer(event, new Event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }  // a graph may still hold it
cudaError_t cudaEventQuery(cudaEvent_t) { return Status{sticky_error}; }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Graph* graph = event_of(event).capture;
  return Status{std::ranges::count(captures, graph) ? synchronise(graph->streams[0])
                                                    : sticky_error};
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event_of(event).capture = capture_of(stream);
  return Status{submit(stream, [=] { event_of(event).time = std::chrono::steady_clock::now(); })};
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const std::chrono::duration<float, std::milli> elapsed =
      event_of(end).time - event_of(start).time;
  return answer(milliseconds, elapsed.count());
}

// A stream that waits for a captured one joins its capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Graph* graph = event_of(event).capture;
  if (std::ranges::count(captures, graph)) graph->streams.push_back(stream);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  static u64 last_id = 0;
  captures.push_back(new Graph{{}, {stream}, ++last_id});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* result) {
  Graph* graph = capture_of(stream);
  std::erase(captures, graph);
  if (!graph || graph->is_invalidated) return cudaErrorStreamCaptureInvalidated;
  return answer(result, graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return answer(status, capture_of(stream) != nullptr);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* result,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  Graph* graph = capture_of(stream);
  if (id && graph) *id = graph->id;
  if (result) answer(result, graph);
  if (dependencies) *dependencies = 0;
  return answer(status, graph != nullptr);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return answer(count, graph_of(graph)->nodes.size());
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* result, cudaGraph_t graph,
                                          unsigned long long) {
  return answer(result, new Graph(*graph_of(graph)));
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph_of(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  delete graph_of(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  return Status{submit(stream, [=] {
    for (const Work& node : graph_of(graph)->nodes) node();
  })};
}

// For the Python layer, which runs on the host the ops that have no PTX. `work` may be null.
bool gpusim_is_capturing(CUstream stream) { return capture_of(stream); }
int gpusim_submit(CUstream stream, int (*work)()) {
  return submit(stream, [=] {
    require(!work || work() == 0, "an op that runs on the host failed in a graph");
  });
}

}  // extern "C"
}  // namespace gpusim
