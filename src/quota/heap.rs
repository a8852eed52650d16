//! Keeps the allocator and the MySQL driver from holding on to memory that no quota counts.
#![allow(unsafe_code)]

/// glibc maps each huge buffer afresh, however much it has free, so call this before taking one.
pub fn trim() {
    // SAFETY: malloc_trim takes the allocator's own locks and releases only free pages.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Call before any thread starts.
pub fn tune() {
    // The driver's pool would keep 128 buffers for the life of the process, each as large as a statement that it once held.
    // SAFETY: no other thread is there to read the environment, which is the only way to set this.
    unsafe { std::env::set_var("MYSQL_ASYNC_BUFFER_SIZE_CAP", "0") };
    // SAFETY: mallopt takes two integers and only sets the allocator's parameters.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        // Left alone, both thresholds grow with the largest block ever freed, and each thread hoards its own arena.
        libc::mallopt(libc::M_MMAP_THRESHOLD, super::MAPPED_BYTES as i32);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 16 << 20);
        libc::mallopt(libc::M_ARENA_MAX, 2);
    }
}
