#pragma once

#define MINDSPEED_SIM_API __attribute__((visibility("default")))
