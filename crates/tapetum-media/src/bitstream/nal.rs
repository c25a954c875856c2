//! Splits H.264 and H.265 into NAL units, which are their packets.

use crate::boxes::Reader;

const START_CODE: &[u8] = &[0, 0, 1];

/// The contents of the box `avcC` or `hvcC`.
pub struct Configuration<'a> {
    /// The bytes of the length that comes before each unit of a sample.
    pub length_width: usize,
    pub parameter_sets: Vec<&'a [u8]>,
}

impl<'a> Configuration<'a> {
    /// A stream without a record has its parameter sets in its samples.
    const IN_BAND: Self = Self {
        length_width: 4,
        parameter_sets: Vec::new(),
    };

    pub fn from_avcc(record: &'a [u8]) -> Option<Self> {
        if record.is_empty() {
            return Some(Self::IN_BAND);
        }
        let mut reader = Reader(record.get(4..)?);
        let mut configuration = Self::new(&mut reader)?;
        let sequence_set_count = reader.number(1)? & 31;
        configuration.read_sets(&mut reader, sequence_set_count)?;
        let picture_set_count = reader.number(1)?;
        configuration.read_sets(&mut reader, picture_set_count)?;
        Some(configuration)
    }

    pub fn from_hvcc(record: &'a [u8]) -> Option<Self> {
        if record.is_empty() {
            return Some(Self::IN_BAND);
        }
        let mut reader = Reader(record.get(21..)?);
        let mut configuration = Self::new(&mut reader)?;
        for _ in 0..reader.number(1)? {
            let _kind = reader.number(1)?;
            let count = reader.number(2)?;
            configuration.read_sets(&mut reader, count)?;
        }
        Some(configuration)
    }

    fn new(reader: &mut Reader<'a>) -> Option<Self> {
        Some(Self {
            length_width: (reader.number(1)? & 3) + 1,
            parameter_sets: Vec::new(),
        })
    }

    fn read_sets(&mut self, reader: &mut Reader<'a>, count: usize) -> Option<()> {
        // H.264 allows 32 sets for sequences and 256 for pictures, and H.265 fewer.
        const MAX_SETS: usize = 288;
        if self.parameter_sets.len() + count > MAX_SETS {
            return None;
        }
        for _ in 0..count {
            let length = reader.number(2)?;
            self.parameter_sets.push(reader.bytes(length)?);
        }
        Some(())
    }
}

/// Whether a part of the unit was overwritten with zeros, as by a download that left a hole. A sound
/// unit never has three in a row but as padding at its end, and decoders would paint over the rest.
pub fn has_hole(unit: &[u8]) -> bool {
    // This is longer than the start codes that some muxers leave inside a unit.
    const HOLE: [u8; 8] = [0; 8];
    let end = unit.iter().rposition(|&byte| byte != 0).unwrap_or(0);
    unit[..end].windows(HOLE.len()).any(|window| window == HOLE)
}

/// The units of a sample, none of which is empty.
#[derive(Clone)]
pub struct Units<'a> {
    rest: &'a [u8],
    /// `None` stands for start codes in place of lengths, which browsers write into Matroska.
    length_width: Option<usize>,
}

impl<'a> Units<'a> {
    /// Returns `None` if the units do not fill the sample.
    pub fn new(sample: &'a [u8], length_width: usize) -> Option<Self> {
        let with_lengths = Self {
            rest: sample,
            length_width: Some(length_width),
        };
        let mut trial = with_lengths.clone();
        trial.by_ref().for_each(drop);
        if trial.rest.is_empty() {
            return Some(with_lengths);
        }
        // A start code of three bytes is not taken, since the length of a damaged unit looks like one.
        let rest = sample.strip_prefix(&[0])?.strip_prefix(START_CODE)?;
        Some(Self {
            rest,
            length_width: None,
        })
    }

    fn take_by_length(&mut self, width: usize) -> Option<&'a [u8]> {
        let mut reader = Reader(self.rest);
        let length = reader.number(width)?;
        let unit = reader.bytes(length)?;
        self.rest = reader.0;
        Some(unit)
    }

    fn take_to_start_code(&mut self) -> &'a [u8] {
        let mut windows = self.rest.windows(START_CODE.len());
        let end = windows.position(|window| window == START_CODE);
        let (mut unit, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        self.rest = rest.get(START_CODE.len()..).unwrap_or_default();
        // Zeros before a start code are padding.
        while let [start @ .., 0] = unit {
            unit = start;
        }
        unit
    }
}

impl<'a> Iterator for Units<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        while !self.rest.is_empty() {
            let unit = match self.length_width {
                Some(width) => self.take_by_length(width)?,
                None => self.take_to_start_code(),
            };
            if !unit.is_empty() {
                return Some(unit);
            }
        }
        None
    }
}
