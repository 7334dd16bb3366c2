//! Loaded libraries on Windows.

use std::ffi::{CStr, OsString, c_void};
use std::os::windows::ffi::OsStringExt;
use std::path::PathBuf;
use windows_sys::Win32::Foundation::HMODULE;
use windows_sys::Win32::System::Diagnostics::Debug::{IMAGE_DIRECTORY_ENTRY_IMPORT, IMAGE_NT_HEADERS64};
use windows_sys::Win32::System::LibraryLoader::*;
use windows_sys::Win32::System::SystemServices::{IMAGE_DOS_HEADER, IMAGE_IMPORT_DESCRIPTOR};

/// A loaded library, or the program. It stays loaded from now on. A module's handle is the address of its image.
pub(crate) struct Library(HMODULE);

impl Library {
    /// Finds the one that is mapped at an address.
    pub fn holding(address: *const c_void) -> Option<Self> {
        let mut module = std::ptr::null_mut();
        let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
        // SAFETY: with that flag, the name is any address.
        (unsafe { GetModuleHandleExW(flags, address.cast(), &mut module) } != 0).then_some(Self(module))
    }

    pub fn path(&self) -> Option<PathBuf> {
        const LONGEST_PATH: usize = 32_768;
        let mut units = vec![0; LONGEST_PATH];
        // SAFETY: the module is loaded, and there is so much room.
        let len = unsafe { GetModuleFileNameW(self.0, units.as_mut_ptr(), LONGEST_PATH as u32) } as usize;
        (len > 0).then(|| OsString::from_wide(&units[..len]).into())
    }

    /// A function that it or one of its dependencies exports, or null. Windows itself looks in just one module.
    pub fn find(&self, name: &CStr) -> *const c_void {
        // SAFETY: the modules are loaded, and the name is terminated.
        let exported = |module| unsafe { GetProcAddress(module, name.as_ptr().cast()) };
        let found = [self.0].into_iter().chain(self.dependencies()).find_map(exported);
        found.map_or(std::ptr::null(), |function| function as *const c_void)
    }

    /// The modules in its table of imports.
    fn dependencies(&self) -> Vec<HMODULE> {
        // A module's handle is the address of its image, and the headers give offsets from that.
        let at = |offset: u32| self.0.wrapping_byte_add(offset as usize);
        // SAFETY: the loader has checked these headers, and the table ends with an entry that has no name.
        unsafe {
            // The image starts with a DOS header, whose `e_lfanew` is the offset of the NT headers.
            let headers = at((*self.0.cast::<IMAGE_DOS_HEADER>()).e_lfanew as u32).cast::<IMAGE_NT_HEADERS64>();
            let table =
                (*headers).OptionalHeader.DataDirectory[usize::from(IMAGE_DIRECTORY_ENTRY_IMPORT)].VirtualAddress;
            // It imports nothing.
            if table == 0 {
                return Vec::new();
            }
            let names = (0..).map(|index| (*at(table).cast::<IMAGE_IMPORT_DESCRIPTOR>().add(index)).Name);
            let modules = names.take_while(|&name| name != 0).map(|name| GetModuleHandleA(at(name).cast()));
            modules.filter(|module| !module.is_null()).collect()
        }
    }
}
