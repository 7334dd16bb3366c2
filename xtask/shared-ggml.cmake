# CMake reads this in ggml's directory alone, so the rest of llama.cpp stays static. Each shared library gets its own C++ runtime,
# from Zig as from the NDK, and an exception that one throws cannot be caught by its type in another. ggml's interface is C.
set(BUILD_SHARED_LIBS ON)

# Under MinGW, ggml marks no exports, and so the linker exports everything. With Zig that includes `atexit`, which then clashes.
if(MINGW)
    add_compile_options("-Dvisibility(kind)=dllexport")
endif()
