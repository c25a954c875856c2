//! Zeroed, aligned memory that the system commits when it is first touched.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::{Pod, Zeroable};
use memmap2::{MmapOptions, MmapRaw};

use crate::{Error, Matrix};

pub const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;
const ARENA_CHUNK: usize = 32 * HUGE_PAGE;

/// Keeps a server's memory from creeping upwards. By default glibc gives threads up to eight heaps
/// for each core, each with its own high-water mark, and once it has freed a buffer of a picture's
/// size it puts the later ones in those heaps too.
pub fn bound_allocator_growth() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        const M_TRIM_THRESHOLD: i32 = -1;
        const M_MMAP_THRESHOLD: i32 = -3;
        const M_ARENA_MAX: i32 = -8;
        // SAFETY: it takes two integers, and may be called at any time.
        unsafe extern "C" {
            safe fn mallopt(parameter: i32, value: i32) -> i32;
        }
        mallopt(M_ARENA_MAX, 2);
        mallopt(M_MMAP_THRESHOLD, 4 << 20);
        mallopt(M_TRIM_THRESHOLD, 8 << 20);
    }
}

/// The sole owner of a range of a mapping.
pub struct Region {
    mapping: Arc<MmapRaw>,
    offset: usize,
    bytes: usize,
}

impl Region {
    pub fn reserve(bytes: usize) -> Result<Self, Error> {
        let bytes = bytes.max(1).next_multiple_of(CACHE_LINE);
        // A large region starts on a huge page's boundary, for which the mapping has extra room.
        let alignment = if bytes >= HUGE_PAGE {
            HUGE_PAGE
        } else {
            CACHE_LINE
        };
        let mapping = MmapOptions::new()
            .len(bytes + alignment)
            .no_reserve_swap()
            .map_anon();
        let mapping = MmapRaw::from(mapping.map_err(|source| Error::Memory { bytes, source })?);
        Ok(Self {
            offset: mapping.as_ptr().align_offset(alignment),
            mapping: Arc::new(mapping),
            bytes,
        })
    }

    /// Asks for huge pages, which mean fewer TLB misses and page faults. It is only a hint, and the
    /// memory works the same without them.
    pub fn with_huge_pages(self) -> Self {
        #[cfg(target_os = "linux")]
        let _ = self.mapping.advise(memmap2::Advice::HugePage);
        self
    }

    pub fn values<T: Pod>(&self) -> &[T] {
        // SAFETY: the range lies in the mapping, is aligned to a cache line, and belongs to this
        // region alone.
        unsafe {
            std::slice::from_raw_parts(
                self.mapping.as_ptr().add(self.offset).cast(),
                self.bytes / size_of::<T>(),
            )
        }
    }

    pub fn values_mut<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: as in `values`.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.mapping.as_mut_ptr().add(self.offset).cast(),
                self.bytes / size_of::<T>(),
            )
        }
    }
}

/// Lays weights end to end in the order of use, so that small layers share huge pages too.
#[derive(Default)]
pub struct Arena(Mutex<Option<Region>>);

impl Arena {
    pub fn take(&self, bytes: usize) -> Result<Region, Error> {
        let bytes = bytes.next_multiple_of(CACHE_LINE);
        let mut slot = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let free = match slot.take().filter(|free| free.bytes >= bytes) {
            Some(free) => free,
            None => Region::reserve(bytes.max(ARENA_CHUNK))?.with_huge_pages(),
        };
        let mapping = Arc::clone(&free.mapping);
        *slot = Some(Region {
            mapping,
            offset: free.offset + bytes,
            bytes: free.bytes - bytes,
        });
        Ok(Region { bytes, ..free })
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; CACHE_LINE]);

/// Room that is kept from one call of a kernel to the next, and grows as needed.
#[derive(Default)]
pub struct Buffer(Vec<CacheLine>);

impl Buffer {
    /// The values start on a cache line, and hold whatever earlier calls have left.
    pub fn room<T: Pod>(&mut self, length: usize) -> &mut [T] {
        let lines = (length * size_of::<T>()).div_ceil(CACHE_LINE);
        self.0.resize(self.0.len().max(lines), CacheLine::zeroed());
        &mut bytemuck::cast_slice_mut(&mut self.0)[..length]
    }
}

/// The values of a matrix that this backend made.
pub fn values(matrix: &Matrix) -> &[f32] {
    &matrix.storage.get::<Region>().values()[..matrix.rows() * matrix.width()]
}

pub fn values_mut(matrix: &mut Matrix) -> &mut [f32] {
    let count = matrix.rows() * matrix.width();
    &mut matrix.storage.get_mut::<Region>().values_mut()[..count]
}

/// An output that the tasks of one parallel loop write in disjoint parts.
pub struct Disjoint<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: access goes through `part`, whose callers keep the parts apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self {
            start: values.as_mut_ptr(),
            length: values.len(),
            borrow: PhantomData,
        }
    }

    /// An element's address, which is only for prefetching.
    pub fn address(&self, index: usize) -> *const T {
        self.start.wrapping_add(index)
    }

    /// # Safety
    /// No live [`Disjoint::part`] may overlap these values.
    #[inline(always)]
    pub unsafe fn read(&self, first: usize, length: usize) -> &'a [T] {
        assert!(first + length <= self.length);
        unsafe { std::slice::from_raw_parts(self.start.add(first), length) }
    }

    /// # Safety
    /// No other live part may overlap this one.
    #[inline(always)]
    pub unsafe fn part(&self, first: usize, length: usize) -> &'a mut [T] {
        assert!(first + length <= self.length);
        unsafe { std::slice::from_raw_parts_mut(self.start.add(first), length) }
    }
}
