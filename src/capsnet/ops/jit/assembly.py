"""Turns LLVM assembly into machine code for this processor. That takes milliseconds, and does not load numba."""

import threading

import torch
from llvmlite import binding

# As wide as torch's own vectors, so that ATEN_CPU_CAPABILITY=avx2 narrows both.
LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8  # float32 numbers in a register

_engines: list[object] = []  # they own the code that has been made
_lock = threading.Lock()


def compile_assembly(assembly: str, name: str) -> int:
    """The address of the named function. Its variables go into registers, and the rest is compiled as written."""
    with _lock:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        features = binding.get_host_cpu_features()
        features.update({name: False for name in features if LANES < 16 and name.startswith(("avx512", "avx10"))})
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
            cpu=binding.get_host_cpu_name(), features=features.flatten(), jit=True
        )
        module, passes = binding.parse_assembly(assembly), binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
        engine = binding.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        _engines.append(engine)
        return engine.get_function_address(name)
