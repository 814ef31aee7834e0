//! Decoding a function result that is selected as one record, which Postgres plans several times
//! faster than a function in `from`.

use bytes::Buf;
use tokio_postgres::types::{FromSql, Type};

/// The fields of a record that have not been read yet. Each is a type oid, a length that is
/// negative for null, and the bytes.
pub struct Record<'a>(&'a [u8]);

impl<'a> FromSql<'a> for Record<'a> {
    fn from_sql(
        _: &Type,
        mut raw: &'a [u8],
    ) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let _field_count = raw.try_get_u32()?;
        Ok(Self(raw))
    }

    fn accepts(sql_type: &Type) -> bool {
        *sql_type == Type::RECORD
    }
}

impl<'a> Record<'a> {
    /// The next field. Like `Row::get`, it panics if that is not a `T`.
    pub fn read_field<T: FromSql<'a>>(&mut self) -> T {
        let sql_type = Type::from_oid(self.0.get_u32()).expect("a field has a built-in type");
        let raw =
            usize::try_from(self.0.get_i32()).ok().and_then(|length| self.0.split_off(..length));
        T::from_sql_nullable(&sql_type, raw)
            .expect("a field has the type that its function declares")
    }
}
