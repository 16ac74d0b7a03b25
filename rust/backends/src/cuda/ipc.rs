//! A GPU's segments in other processes.

use std::ffi::c_char;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{CUdeviceptr, CUipcMem_flags, CUipcMemHandle, CUuuid};
use dlpool_core::NativeError;

use super::context::device_at;
use super::{Context, Driver, device_count};

/// Names a segment on any GPU of the machine. Each process may number those in its own way.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct IpcHandle {
    memory: [c_char; 64],
    uuid: [c_char; 16],
}

fn uuid_of(index: u32) -> Result<[c_char; 16], NativeError> {
    let (driver, mut uuid) = (Driver::get()?, CUuuid { bytes: [0; 16] });
    // SAFETY: `uuid` is a valid place for the result.
    unsafe { driver.cuDeviceGetUuid_v2(&mut uuid, device_at(driver, index)?) }?;
    Ok(uuid.bytes)
}

impl IpcHandle {
    /// The context must be current.
    pub fn of(
        driver: &Driver,
        context: Context,
        segment: CUdeviceptr,
    ) -> Result<Self, NativeError> {
        let mut handle = CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: `handle` is a valid place for the result.
        unsafe { driver.cuIpcGetMemHandle(&mut handle, segment) }?;
        Ok(Self { memory: handle.reserved, uuid: uuid_of(context.index)? })
    }

    /// The index of its device in this process.
    pub fn device(&self) -> Result<u32, NativeError> {
        for index in 0..device_count()? {
            if uuid_of(index)? == self.uuid {
                return Ok(index);
            }
        }
        Err(NativeError::other("the buffer's GPU is not visible here: see CUDA_VISIBLE_DEVICES"))
    }
}

/// Another process's segment. It is not kept for reuse, since its owner must not free it while it
/// is mapped.
pub(crate) struct IpcMapping {
    context: Context,
    pub addr: usize,
}

impl IpcMapping {
    pub fn new(handle: &IpcHandle) -> Result<Self, NativeError> {
        let (context, mut addr) = (Context::of(handle.device()?)?, 0);
        let memory = CUipcMemHandle { reserved: handle.memory };
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: `addr` is a valid place for the result.
        context.run(|driver| unsafe { driver.cuIpcOpenMemHandle_v2(&mut addr, memory, flags) })?;
        Ok(Self { context, addr: addr as usize })
    }
}

impl Drop for IpcMapping {
    fn drop(&mut self) {
        // SAFETY: it is the mapping from `new`. A pool drops a keeper after the device has finished.
        let _ = self
            .context
            .run(|driver| unsafe { driver.cuIpcCloseMemHandle(self.addr as CUdeviceptr) });
    }
}
