// What the runtime and the driver share: launching a kernel, and the limits that a card sets.
#pragma once

#include "api/streams.h"
#include "machine/launch.h"

namespace gpusim {

// A null kernel is one that had no PTX, which has been reported.
int launch(Kernel* kernel, const CUlaunchConfig& config, void** arguments);
int set_function_attribute(Kernel* kernel, int which, int value);
int function_attribute(const Kernel& kernel, int which);
int max_active_clusters(const CUlaunchAttribute* attributes, unsigned count);
int device_attribute(int which);
void* driver_function(const std::string& name);

// Adds a line to GPUSIM_TRACE.
void trace(const std::string& name, const LaunchShape& shape, const Traffic& traffic);

}  // namespace gpusim
