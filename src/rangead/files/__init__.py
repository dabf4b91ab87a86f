"""Reading and writing tables, and the spelling of their cells. Nothing here knows of guards."""

from rangead.files.cells import DAY, SERIAL_DAYS, CellReader, Spelling, is_dotted_clock, looks_like_dates
from rangead.files.dataframes import is_frame, to_frame, to_series
from rangead.files.headers import listed, name_key, select
from rangead.files.opening import parquet_files
from rangead.files.reading import TableFile, without_totals
