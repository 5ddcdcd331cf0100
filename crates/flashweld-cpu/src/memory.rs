//! Host memory that starts on a cache line, and whose allocation may fail.

use std::{
    alloc::{self, Layout},
    ops::Range,
    ptr,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use flashweld_core::backend::Memory;
use memmap2::{MmapMut, MmapRaw};

/// The bytes of a cache line.
pub(crate) const LINE: usize = 64;
/// Smaller allocations come from the heap.
const MIN_MAPPED: usize = 32 << 10;
const HUGE_PAGE: usize = 2 << 20;
const SLAB: usize = 64 << 20;

/// The pointer of a [`Memory::address`].
pub(crate) fn pointer<T>(address: u64) -> *mut T {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// Memory that someone else owns.
pub(crate) struct Foreign(pub u64);

struct Heap {
    address: u64,
    layout: Layout,
}

/// A part of a mapping.
struct Mapped {
    address: u64,
    mapping: Arc<MmapRaw>,
    range: Range<usize>,
}

/// Lays uploads end to end in slabs of transparent huge pages, since most matrices are too small to fill one.
#[derive(Default)]
pub(crate) struct Arena {
    /// The newest slab, and the start of its unused part.
    open: Mutex<(Weak<MmapRaw>, usize)>,
}

/// Zeros that take no physical memory until they are written.
pub(crate) fn zeros(bytes: usize) -> Option<Arc<dyn Memory>> {
    if bytes >= MIN_MAPPED {
        return Some(Mapped::part(map(bytes)?, 0..bytes));
    }
    let layout = Layout::from_size_align(bytes.max(1), LINE).ok()?.pad_to_align();
    // SAFETY: the layout is not empty.
    let start = ptr::NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
    Some(Arc::new(Heap { address: start.as_ptr().expose_provenance() as u64, layout }))
}

/// The memory that this process can still use, within any limit of its container.
pub(crate) fn free_bytes() -> Option<usize> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // Elsewhere swap grows on demand, so what is free now says little.
    let usable = if cfg!(target_os = "linux") { system.available_memory() } else { system.total_memory() };
    let allowed = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    (system.total_memory() > 0).then(|| usize::try_from(usable.min(allowed) + system.free_swap()).ok()).flatten()
}

fn map(bytes: usize) -> Option<Arc<MmapRaw>> {
    MmapMut::map_anon(bytes).ok().map(|mapping| Arc::new(mapping.into()))
}

impl Arena {
    /// Zeros that are about to be filled.
    pub fn zeros(&self, bytes: usize) -> Option<Arc<dyn Memory>> {
        if bytes < MIN_MAPPED {
            return zeros(bytes);
        }
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        let (slab, start) = match open.0.upgrade() {
            Some(slab) if bytes <= slab.len().saturating_sub(open.1) => (slab, open.1),
            _ => {
                let slab = map(bytes.max(SLAB).checked_add(HUGE_PAGE)?)?;
                // A kernel without transparent huge pages refuses the advice, and the memory works all the same.
                #[cfg(target_os = "linux")]
                let _ = slab.advise(memmap2::Advice::HugePage);
                let start = slab.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
                (slab, start)
            }
        };
        *open = (Arc::downgrade(&slab), (start + bytes).next_multiple_of(LINE));
        Some(Mapped::part(slab, start..start + bytes))
    }
}

impl Mapped {
    fn part(mapping: Arc<MmapRaw>, range: Range<usize>) -> Arc<dyn Memory> {
        Arc::new(Self { address: (mapping.as_mut_ptr().expose_provenance() + range.start) as u64, mapping, range })
    }
}

impl Drop for Mapped {
    /// Gives back the pages of this part, which would otherwise last as long as any other part of its slab.
    fn drop(&mut self) {
        const LARGEST_BASE_PAGE: usize = 64 << 10;
        let base = self.mapping.as_ptr().addr();
        let start = (base + self.range.start).next_multiple_of(LARGEST_BASE_PAGE);
        let end = (base + self.range.end) / LARGEST_BASE_PAGE * LARGEST_BASE_PAGE;
        if start < end {
            // SAFETY: these are whole pages inside this part, which nothing uses any more.
            #[cfg(unix)]
            let _ = unsafe {
                self.mapping.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start - base, end - start)
            };
        }
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: `zeros` allocated this address with this layout.
        unsafe { alloc::dealloc(pointer(self.address), self.layout) };
    }
}

impl Memory for Foreign {
    fn address(&self) -> u64 {
        self.0
    }
}

impl Memory for Heap {
    fn address(&self) -> u64 {
        self.address
    }
}

impl Memory for Mapped {
    fn address(&self) -> u64 {
        self.address
    }
}

#[cfg(test)]
mod tests {
    use std::slice;

    use super::*;

    #[test]
    fn freeing_a_part_of_a_slab_leaves_its_neighbours() {
        const BYTES: usize = 300_001;
        let arena = Arena::default();
        let [before, freed, after] = [(); 3].map(|()| arena.zeros(BYTES).unwrap());
        assert_eq!(after.address() - before.address(), 2 * BYTES.next_multiple_of(LINE) as u64);
        // SAFETY: each part is `BYTES` long, and only one slice exists at a time.
        let bytes = |part: &Arc<dyn Memory>| unsafe { slice::from_raw_parts_mut(pointer::<u8>(part.address()), BYTES) };
        [&before, &freed, &after].into_iter().for_each(|part| bytes(part).fill(1));
        drop(freed);
        assert!([&before, &after].into_iter().all(|part| bytes(part).iter().all(|&byte| byte == 1)));
        drop((before, after));
        assert_eq!(arena.open.lock().unwrap().0.strong_count(), 0, "the slab outlived its parts");
    }
}
