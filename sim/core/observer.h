// Watches a launch. Checked mode and the estimate are observers; neither changes what an instruction computes.
#pragma once

#include <memory>
#include <vector>

#include "sim/cube_instruction.h"
#include "sim/launch.h"
#include "sim/vector_instruction.h"

namespace mindspeed_sim {

// The blocks of an observed launch run one at a time, each until it ends or waits. So do the cores of a mixed block,
// and CurrentCore() tells whose it is. Each See comes before its instruction runs, and for a wait, once the flag is
// there.
class Observer {
public:
    virtual ~Observer() = default;
    virtual void BeginCore(const Core& core) = 0;
    virtual void See(const VectorInstruction& instruction) = 0;
    virtual void See(const CopyInstruction& instruction) = 0;
    virtual void See(const SyncInstruction& instruction) = 0;
    virtual void See(const ScalarInstruction& instruction) = 0;
    virtual void See(const FractalCopy& instruction) = 0;
    virtual void See(const FractalLoad& instruction) = 0;
    virtual void See(const CubeMultiply& instruction) = 0;
    virtual void See(const ResultCopy& instruction) = 0;
    virtual void See(const ResultToL1& instruction) = 0;
    virtual void See(const CrossCoreInstruction& instruction) = 0;
    virtual void See(const BlockSignal& instruction) = 0;
    virtual void EndCore() = 0;
    virtual void EndBlock() {}
    virtual void EndLaunch() {}
};

std::unique_ptr<Observer> MakeChecker(const Launch& launch);
std::unique_ptr<Observer> MakeEstimator(const Launch& launch);

// Those that the current settings ask for.
std::vector<std::unique_ptr<Observer>> MakeObservers(const Launch& launch);

}  // namespace mindspeed_sim
