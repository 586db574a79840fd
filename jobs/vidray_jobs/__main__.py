from vidray_jobs.cli import main

main()
