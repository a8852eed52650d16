//! MessagePack as upstream's encoder spells it.

use rmp::encode;

const IN_MEMORY: &str = "writing to memory";

pub(super) trait Pack {
    fn raw(&mut self, bytes: &[u8]) -> &mut Self;
    fn map(&mut self, entries: usize) -> &mut Self;
    fn array(&mut self, items: usize) -> &mut Self;
    fn str(&mut self, text: impl AsRef<[u8]>) -> &mut Self;
    fn bin(&mut self, bytes: &[u8]) -> &mut Self;
    fn uint(&mut self, value: u64) -> &mut Self;
    fn int(&mut self, value: i64) -> &mut Self;

    fn nil(&mut self) -> &mut Self {
        self.raw(&[0xc0])
    }

    fn bool(&mut self, value: bool) -> &mut Self {
        self.raw(&[0xc2 | u8::from(value)])
    }

    fn table_name(&mut self, schema: &str, name: &str, id: i64, partitioned: bool) -> &mut Self {
        self.map(4).str("db-name").str(schema).str("tbl-name").str(name);
        self.str("tbl-id").int(id).str("is-partition").bool(partitioned)
    }
}

impl Pack for Vec<u8> {
    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.extend_from_slice(bytes);
        self
    }

    fn map(&mut self, entries: usize) -> &mut Self {
        encode::write_map_len(self, entries as u32).expect(IN_MEMORY);
        self
    }

    fn array(&mut self, items: usize) -> &mut Self {
        encode::write_array_len(self, items as u32).expect(IN_MEMORY);
        self
    }

    fn str(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        encode::write_str_len(self, text.as_ref().len() as u32).expect(IN_MEMORY);
        self.raw(text.as_ref())
    }

    fn bin(&mut self, bytes: &[u8]) -> &mut Self {
        encode::write_bin(self, bytes).expect(IN_MEMORY);
        self
    }

    fn uint(&mut self, value: u64) -> &mut Self {
        encode::write_uint(self, value).expect(IN_MEMORY);
        self
    }

    /// Unlike most encoders, upstream's keeps a positive value in the signed forms.
    fn int(&mut self, value: i64) -> &mut Self {
        match value {
            ..128 => encode::write_sint(self, value).map(drop),
            128..0x8000 => encode::write_i16(self, value as i16),
            0x8000..0x8000_0000 => encode::write_i32(self, value as i32),
            _ => encode::write_i64(self, value),
        }
        .expect(IN_MEMORY);
        self
    }
}
