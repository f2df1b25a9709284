#pragma once

#define OAKUM_SIM_EXPORT extern "C" __attribute__((visibility("default")))
