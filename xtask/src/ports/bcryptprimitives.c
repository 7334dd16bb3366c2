// Rust's standard library imports this from Windows 10. Wine 8.0, which Debian 12 has, lacks it.

#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *bytes, SIZE_T count) {
    return RtlGenRandom(bytes, (ULONG) count);
}
