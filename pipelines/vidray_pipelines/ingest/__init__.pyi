from .options import DownloadPolicy as DownloadPolicy
from .pipeline import ingest as ingest
from .repair import verify_store as verify_store
from .report import IngestReport as IngestReport
