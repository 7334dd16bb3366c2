# Adjusts the build of the llama.cpp that `hexrock` links. `.cargo/config.toml` has CMake read this after `project()`.

# `llama-cpp-2` asks for the library of llama.cpp's programs, whatever its features. It takes longer than all the rest, and
# nothing here calls it.
set(LLAMA_BUILD_COMMON OFF)

# Every chip that runs Windows on ARM with an NPU has these. Elsewhere the program chooses as it starts.
if(WIN32 AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|ARM64)$")
    set(GGML_CPU_ARM_ARCH armv8.2-a+dotprod+fp16)
endif()

# This waits until the targets exist.
function(hexrock_tune_llama)
    # Most of libllama loads models and describes their graphs. Only the sources that loop over tokens, cells or logits gain from
    # more than -O1.
    if(CMAKE_BUILD_TYPE STREQUAL "Release" AND NOT MSVC)
        target_compile_options(llama PRIVATE -O1)
        set(hot llama-batch llama-context llama-graph llama-kv-cache llama-sampler llama-vocab unicode)
        list(TRANSFORM hot REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/\\0.cpp")
        set_source_files_properties(${hot} TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O3)
    endif()
    # ggml drops the prefix on Windows, but llama-cpp-sys-2 looks for it.
    if(MINGW)
        set_target_properties(ggml ggml-base ggml-cpu PROPERTIES PREFIX lib)
    endif()
endfunction()
if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.19 AND PROJECT_NAME STREQUAL "llama.cpp")
    cmake_language(DEFER CALL hexrock_tune_llama)
endif()
