"""DeepSpeed's configuration format and schedulers, on top of zfx. The deepspeed package is not needed."""
