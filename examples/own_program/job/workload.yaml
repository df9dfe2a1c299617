framework: none
run: echo "batches of $BATCH_SIZE"
