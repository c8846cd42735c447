"""Turns LLVM assembly into machine code for this processor. That takes milliseconds, and does not load numba."""

import threading

from llvmlite import binding

LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8  # float32 numbers in a vector register

_engines: list[object] = []  # they own the code that has been made
_lock = threading.Lock()


def compile_assembly(assembly: str, name: str) -> int:
    """The address of the named function. Its variables go into registers, and the rest is compiled as written."""
    with _lock:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
            cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), jit=True
        )
        module, passes = binding.parse_assembly(assembly), binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
        engine = binding.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        _engines.append(engine)
        return engine.get_function_address(name)
